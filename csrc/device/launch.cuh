// The only place that starts a kernel.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace switch_kernels {

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), unsigned blocks, dim3 threads, void* stream, Args... args) {
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(args...);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("switch_kernels could not launch a CUDA kernel: ") +
                             cudaGetErrorString(error) + ". See docs/installation.md.");
  }
}

}  // namespace switch_kernels
