// The only place that starts a kernel.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <stdexcept>
#include <string>

namespace switch_kernels {

// Every kernel starts with this, since from Hopper on it is launched while the last one runs. That
// hides the microsecond or two between launches.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), unsigned blocks, dim3 threads, void* stream, Args... args) {
  // The code that will run decides, and not the GPU: Hopper can run PTX that was made for Ampere.
  static thread_local std::map<std::pair<int, void*>, bool> awaits;
  int device = 0;
  cudaGetDevice(&device);
  const auto [entry, is_new] = awaits.try_emplace({device, reinterpret_cast<void*>(kernel)}, false);
  if (cudaFuncAttributes code; is_new && cudaFuncGetAttributes(&code, kernel) == cudaSuccess) {
    entry->second = code.ptxVersion >= 90;
  }
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {blocks, threads, 0, static_cast<cudaStream_t>(stream),
                                     &early, entry->second ? 1u : 0u};
  cudaLaunchKernelEx(&config, kernel, args...);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("switch_kernels could not launch a CUDA kernel: ") +
                             cudaGetErrorString(error) + ". See docs/installation.md.");
  }
}

}  // namespace switch_kernels
