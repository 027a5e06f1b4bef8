// The Python module. Its callers, the ops, have checked every argument.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "rows.h"

namespace sk = switch_kernels;

namespace {

using Address = uintptr_t;
using RowsTuple = std::tuple<Address, int, int64_t, int64_t>;  // the fields of Rows

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

sk::Rows rows(const RowsTuple& fields) {
  const auto& [data, dtype, count, stride] = fields;
  return {at<void>(data), static_cast<sk::Dtype>(dtype), count, stride};
}

void gather(RowsTuple out, RowsTuple source, Address index, int64_t width, Address stream) {
  sk::gather(rows(out), rows(source), at<int32_t>(index), width, at<void>(stream));
}

void combine(RowsTuple out, RowsTuple source, Address slot, Address gate,
             std::optional<RowsTuple> residual, int64_t width, Address stream) {
  const sk::Rows added = residual ? rows(*residual) : sk::Rows{};
  sk::combine(rows(out), rows(source), at<int32_t>(slot), at<float>(gate),
              residual ? &added : nullptr, width, at<void>(stream));
}

void combine_backward(RowsTuple grad_source, Address grad_gate, RowsTuple grad, RowsTuple source,
                      Address gate, Address slot, Address token, int64_t width, Address stream) {
  sk::combine_backward(rows(grad_source), at<float>(grad_gate), rows(grad), rows(source),
                       at<float>(gate), at<int32_t>(slot), at<int32_t>(token), width,
                       at<void>(stream));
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
