// The Python module. Its callers, the ops, have checked every argument.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "rows.h"

namespace sk = switch_kernels;

namespace {

using Address = std::optional<uintptr_t>;  // None for an absent tensor
using Layout = std::tuple<int, int64_t, int64_t>;  // the dtype, count and stride of Rows

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address.value_or(0));
}

sk::Rows rows(Address data, const Layout& layout) {
  const auto& [dtype, count, stride] = layout;
  return {at<void>(data), static_cast<sk::Dtype>(dtype), count, stride};
}

void gather(Address out, Address source, Address index, Layout out_layout, Layout source_layout,
            int64_t width, int choices, Address stream) {
  sk::gather(rows(out, out_layout), rows(source, source_layout), at<int32_t>(index), width,
             choices, at<void>(stream));
}

void combine(Address out, Address source, Address residual, Address slot, Address gate,
             Layout out_layout, Layout source_layout, Layout residual_layout, int64_t width,
             int choices, Address stream) {
  sk::combine(rows(out, out_layout), rows(source, source_layout), rows(residual, residual_layout),
              at<int32_t>(slot), at<float>(gate), width, choices, at<void>(stream));
}

void combine_backward(Address grad_source, Address grad, Address source, Address grad_gate,
                      Address gate, Address slot, Address token, Layout grad_source_layout,
                      Layout grad_layout, Layout source_layout, int64_t width, int choices,
                      Address stream) {
  sk::combine_backward(rows(grad_source, grad_source_layout), at<float>(grad_gate),
                       rows(grad, grad_layout), rows(source, source_layout), at<float>(gate),
                       at<int32_t>(slot), at<int32_t>(token), width, choices, at<void>(stream));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  // A launch blocks while the stream's queue is full, and other threads should run meanwhile.
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("gather", gather, without_gil);
  module.def("combine", combine, without_gil);
  module.def("combine_backward", combine_backward, without_gil);
  module.attr("targets") = SWITCH_KERNELS_TARGETS;
  module.attr("cuda_version") = SWITCH_KERNELS_CUDA_VERSION;
}
