// The kernels that move rows. In each, blockDim.x lanes (a power of two, at most a warp) share one
// output row, and a block holds blockDim.y rows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace switch_kernels {

constexpr int kThreads = 128;
// Loads that a lane issues before it uses the first, to cover the memory latency.
constexpr int kInFlight = 4;

// V elements that move together: in 16-byte words, or as one bare element if V is 1.
template <class T, int V>
struct Pack {
  using Word = std::conditional_t<V == 1, T, uint4>;
  static constexpr int kWords = V * sizeof(T) / sizeof(Word);
  Word words[kWords];

  __device__ static Pack load(const T* row, int64_t index) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      pack.words[i] = reinterpret_cast<const Word*>(row)[index * kWords + i];
    }
    return pack;
  }

  __device__ void store(T* row, int64_t index) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Word*>(row)[index * kWords + i] = words[i];
  }

  __device__ float operator[](int i) const {
    T values[V];
    memcpy(static_cast<void*>(values), words, sizeof(values));
    return static_cast<float>(values[i]);
  }

  // The pack whose element i is value(i), rounded to nearest even.
  template <class F>
  __device__ static Pack of(F value) {
    T values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = static_cast<T>(value(i));
    Pack pack;
    memcpy(static_cast<void*>(pack.words), values, sizeof(values));
    return pack;
  }
};

template <class T>
struct Matrix {
  T* data;
  int64_t count;
  int64_t stride;

  __device__ bool has(int64_t row) const { return row >= 0 && row < count; }
  __device__ T* operator[](int64_t row) const { return data + row * stride; }
};

enum class Mode { copy, scale, scale_add };

__device__ inline int64_t own_row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

// out[r] = scale[r] * source[index[r]] + residual[r], with the terms that `mode` asks for.
// Where the index names no row, neither the source nor the scale is read.
template <Mode mode, class Out, class Source, class Residual, int V>
__global__ void __launch_bounds__(kThreads)
    gather_rows(Matrix<Out> out, Matrix<const Source> source, const int32_t* index,
                const float* scale, Matrix<const Residual> residual, int64_t packs) {
  const int64_t row = own_row();
  if (!out.has(row)) return;
  const int32_t from = index[row];
  const bool found = source.has(from);
  const Source* source_row = source[found ? from : 0];
  const float factor = mode != Mode::copy && found ? scale[row] : 0.0f;

  for (int64_t first = threadIdx.x; first < packs; first += kInFlight * blockDim.x) {
    Pack<Source, V> values[kInFlight] = {};
    Pack<Residual, V> added[kInFlight] = {};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int64_t at = first + u * blockDim.x;
      if (at < packs && found) values[u] = Pack<Source, V>::load(source_row, at);
      if (at < packs && mode == Mode::scale_add) {
        added[u] = Pack<Residual, V>::load(residual[row], at);
      }
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int64_t at = first + u * blockDim.x;
      if (at >= packs) break;
      if constexpr (mode == Mode::copy && std::is_same_v<Out, Source>) {
        values[u].store(out[row], at);
      } else {
        Pack<Out, V>::of([&](int i) {
          if (mode == Mode::copy) return values[u][i];
          if (mode == Mode::scale) return factor * values[u][i];
          return fmaf(factor, values[u][i], added[u][i]);
        }).store(out[row], at);
      }
    }
  }
}

// As gather_rows, for several choices per row: their terms are summed in order, in fp32. A lane's
// loads in flight are those of different choices.
template <Mode mode, class Out, class Source, class Residual, int V>
__global__ void __launch_bounds__(kThreads)
    sum_rows(Matrix<Out> out, Matrix<const Source> source, const int32_t* index, const float* scale,
             Matrix<const Residual> residual, int64_t packs, int choices) {
  const int64_t row = own_row();
  if (!out.has(row)) return;
  for (int64_t at = threadIdx.x; at < packs; at += blockDim.x) {
    Pack<Residual, V> added = {};
    if (mode == Mode::scale_add) added = Pack<Residual, V>::load(residual[row], at);
    float sum[V] = {};
    for (int first = 0; first < choices; first += kInFlight) {
      Pack<Source, V> values[kInFlight] = {};
      float factors[kInFlight] = {};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int64_t choice = row * choices + first + u;
        const int32_t from = first + u < choices ? index[choice] : -1;
        if (!source.has(from)) continue;
        values[u] = Pack<Source, V>::load(source[from], at);
        factors[u] = mode == Mode::copy ? 1.0f : scale[choice];
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
#pragma unroll
        for (int i = 0; i < V; ++i) sum[i] = fmaf(factors[u], values[u][i], sum[i]);
      }
    }
    Pack<Out, V>::of([&](int i) { return sum[i] + added[i]; }).store(out[row], at);
  }
}

// For buffer row r, which choice c of token t has: grad_source[r] = gate[c] * grad[t], and
// grad_gate[c] = dot(grad[t], source[r]), summed in a fixed order. An unused row gets zeros.
// Thread c of the grid also zeroes grad_gate[c] if choice c has no slot.
template <class Source, class Grad, int V>
__global__ void __launch_bounds__(kThreads)
    combine_backward_rows(Matrix<Source> grad_source, float* grad_gate, Matrix<const Grad> grad,
                          Matrix<const Source> source, const float* gate, const int32_t* slot,
                          const int32_t* token, int64_t packs, int choices) {
  const int64_t row = own_row();
  const int32_t from = source.has(row) ? token[row] : -1;
  const bool found = grad.has(from);
  const Grad* grad_row = grad[found ? from : 0];
  int32_t choice = found ? from * choices : 0;
  for (int later = 1; found && later < choices; ++later) {
    if (slot[from * choices + later] == row) choice = from * choices + later;
  }
  const float factor = found ? gate[choice] : 0.0f;
  if (!source.has(row)) packs = 0;  // such a lane stays, for the shuffles

  float dot = 0.0f;
  for (int64_t first = threadIdx.x; first < packs; first += kInFlight * blockDim.x) {
    Pack<Grad, V> grads[kInFlight] = {};
    Pack<Source, V> values[kInFlight] = {};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int64_t at = first + u * blockDim.x;
      if (at < packs && found) {
        grads[u] = Pack<Grad, V>::load(grad_row, at);
        values[u] = Pack<Source, V>::load(source[row], at);
      }
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int64_t at = first + u * blockDim.x;
      if (at >= packs) break;
#pragma unroll
      for (int i = 0; i < V; ++i) dot = fmaf(grads[u][i], values[u][i], dot);
      Pack<Source, V>::of([&](int i) { return factor * grads[u][i]; }).store(grad_source[row], at);
    }
  }
  for (unsigned step = blockDim.x / 2; step > 0; step /= 2) {
    dot += __shfl_xor_sync(0xffffffffu, dot, step);
  }
  if (found && threadIdx.x == 0) grad_gate[choice] = dot;

  const int64_t thread = row * blockDim.x + threadIdx.x;
  if (thread < grad.count * choices && !source.has(slot[thread])) grad_gate[thread] = 0.0f;
}

}  // namespace switch_kernels
