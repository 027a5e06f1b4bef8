// Picks each kernel's types, access width and grid.
#include "rows.h"

#include <algorithm>
#include <launch.cuh>
#include <stdexcept>

#include "row_kernels.cuh"

namespace switch_kernels {
namespace {

// Calls f with a value of the C++ type that `dtype` names.
template <class F>
void with_type(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::bfloat16: return f(__nv_bfloat16{});
    case Dtype::float16: return f(__half{});
    case Dtype::float32: return f(float{});
  }
  throw std::invalid_argument("dtype must be 0 (bfloat16), 1 (float16) or 2 (float32)");
}

template <class T>
Matrix<T> matrix(const Rows& rows) {
  return {static_cast<T*>(rows.data), rows.count, rows.stride};
}

template <class T>
bool rows_aligned(const Matrix<T>& rows) {
  return (reinterpret_cast<uintptr_t>(rows.data) | rows.stride * sizeof(T)) % 16 == 0;
}

// Calls f with the elements per pack: 16 bytes of the narrowest type if every row allows, else 1.
template <class F, class... T>
void with_pack_size(int64_t width, F f, const Matrix<T>&... matrices) {
  constexpr int wide = 16 / std::min({sizeof(T)...});
  if (width % wide == 0 && (rows_aligned(matrices) && ...)) {
    f(std::integral_constant<int, wide>{});
  } else {
    f(std::integral_constant<int, 1>{});
  }
}

// The fewest lanes, up to a warp, that cover a row in one round of loads.
dim3 block_shape(int64_t packs) {
  unsigned lanes = 1;
  while (lanes < 32 && lanes * kInFlight < packs) lanes *= 2;
  return {lanes, kThreads / lanes, 1};
}

unsigned blocks_for(int64_t items, unsigned per_block) {
  return static_cast<unsigned>((items + per_block - 1) / per_block);
}

template <Mode mode, class Out, class Source, class Residual = Source>
void launch_gather(Rows out_rows, Rows source_rows, const int32_t* index, const float* scale,
                   Rows residual_rows, int64_t width, int choices, void* stream) {
  if (out_rows.count == 0) return;
  const auto out = matrix<Out>(out_rows);
  const auto source = matrix<const Source>(source_rows);
  const auto residual = matrix<const Residual>(residual_rows);
  const auto run = [&](auto size) {
    constexpr int V = decltype(size)::value;
    const dim3 block = block_shape(width / V);
    const unsigned blocks = blocks_for(out.count, block.y);
    if (choices == 1) {
      launch(gather_rows<mode, Out, Source, Residual, V>, blocks, block, stream, out, source, index,
             scale, residual, width / V);
    } else {
      launch(sum_rows<mode, Out, Source, Residual, V>, blocks, block, stream, out, source, index,
             scale, residual, width / V, choices);
    }
  };
  with_pack_size(width, run, out, source, residual);
}

template <class Source, class Grad>
void launch_backward(Rows grad_source_rows, float* grad_gate, Rows grad_rows, Rows source_rows,
                     const float* gate, const int32_t* slot, const int32_t* token, int64_t width,
                     int choices, void* stream) {
  if (source_rows.count == 0 && grad_rows.count == 0) return;
  const auto grad_source = matrix<Source>(grad_source_rows);
  const auto grad = matrix<const Grad>(grad_rows);
  const auto source = matrix<const Source>(source_rows);
  const auto run = [&](auto size) {
    constexpr int V = decltype(size)::value;
    const dim3 block = block_shape(width / V);
    const unsigned blocks =
        std::max(blocks_for(source.count, block.y), blocks_for(grad.count * choices, kThreads));
    launch(combine_backward_rows<Source, Grad, V>, blocks, block, stream, grad_source, grad_gate,
           grad, source, gate, slot, token, width / V, choices);
  };
  with_pack_size(width, run, grad_source, grad, source);
}

}  // namespace

void gather(Rows out, Rows source, const int32_t* index, int64_t width, int choices, void* stream) {
  with_type(source.dtype, [&](auto from) {
    with_type(out.dtype, [&](auto to) {
      launch_gather<Mode::copy, decltype(to), decltype(from)>(out, source, index, nullptr, {},
                                                              width, choices, stream);
    });
  });
}

void combine(Rows out, Rows source, Rows residual, const int32_t* slot, const float* gate,
             int64_t width, int choices, void* stream) {
  with_type(source.dtype, [&](auto from) {
    using Source = decltype(from);
    if (residual.data == nullptr) {
      return launch_gather<Mode::scale, Source, Source>(out, source, slot, gate, {}, width, choices,
                                                        stream);
    }
    with_type(residual.dtype, [&](auto added) {
      using Residual = decltype(added);
      using Out = std::conditional_t<std::is_same_v<Source, Residual>, Source, float>;
      launch_gather<Mode::scale_add, Out, Source, Residual>(out, source, slot, gate, residual,
                                                            width, choices, stream);
    });
  });
}

void combine_backward(Rows grad_source, float* grad_gate, Rows grad, Rows source,
                      const float* gate, const int32_t* slot, const int32_t* token, int64_t width,
                      int choices, void* stream) {
  with_type(source.dtype, [&](auto from) {
    using Source = decltype(from);
    const auto run = grad.dtype == source.dtype ? launch_backward<Source, Source>
                                                : launch_backward<Source, float>;
    run(grad_source, grad_gate, grad, source, gate, slot, token, width, choices, stream);
  });
}

}  // namespace switch_kernels
