// The extension's interface: pointers, sizes and a stream, and nothing of torch.
#pragma once

#include <cstdint>

namespace switch_kernels {

// The values are part of the Python interface; ops/rows/plan.py holds the same ones.
enum class Dtype : int { bfloat16 = 0, float16 = 1, float32 = 2 };

// A matrix whose rows are contiguous and `stride` elements apart.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t count;
  int64_t stride;
};

// `index`, `slot` and `gate` have `choices` entries for each token, whose terms are summed.

// out[r] = source[index[r]], or zeros where the index names no row.
void gather(Rows out, Rows source, const int32_t* index, int64_t width, int choices, void* stream);

// out[t] = gate[t] * source[slot[t]] + residual[t]. The residual's data may be null.
void combine(Rows out, Rows source, Rows residual, const int32_t* slot, const float* gate,
             int64_t width, int choices, void* stream);

// For each row r that a choice c of token t has: grad_source[r] = gate[c] * grad[t], and
// grad_gate[c] = dot(grad[t], source[r]). Other rows and choices get zeros.
void combine_backward(Rows grad_source, float* grad_gate, Rows grad, Rows source,
                      const float* gate, const int32_t* slot, const int32_t* token, int64_t width,
                      int choices, void* stream);

}  // namespace switch_kernels
