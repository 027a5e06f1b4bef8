// Stands in for csrc/device/launch.cuh, and runs a kernel on the host: one warp at a time, with a
// fiber for each lane.
#pragma once

#include <cuda_runtime.h>
#include <ucontext.h>

#include <cmath>
#include <functional>
#include <stdexcept>

#undef __launch_bounds__
#define __launch_bounds__(threads)

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim;

namespace host_warp {

constexpr unsigned kLanes = 32;

struct Lane {
  ucontext_t context;
  bool done;
  alignas(16) char stack[1 << 16];
};

inline Lane lanes[kLanes];
inline ucontext_t scheduler;
inline unsigned current, turn;
inline float offered[2][kLanes];  // by the turn's parity, so that no lane overwrites unread values
inline std::function<void()> body;

inline void run_lane() {
  body();
  lanes[current].done = true;
}

inline void run_warp(unsigned first_thread) {
  for (Lane& lane : lanes) {
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack, 0, sizeof(lane.stack)};
    lane.context.uc_link = &scheduler;
    lane.done = false;
    makecontext(&lane.context, run_lane, 0);
  }
  for (turn = 0;; ++turn) {
    unsigned finished = 0;
    for (current = 0; current < kLanes; ++current) {
      const unsigned thread = first_thread + current;
      threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
      swapcontext(&scheduler, &lanes[current].context);
      finished += lanes[current].done;
    }
    if (finished == kLanes) return;
    if (finished > 0) throw std::runtime_error("a lane left while others wait at a shuffle");
  }
}

}  // namespace host_warp

inline float __shfl_xor_sync(unsigned, float value, unsigned distance) {
  using namespace host_warp;
  const unsigned lane = current, parity = turn % 2;
  offered[parity][lane] = value;
  swapcontext(&lanes[lane].context, &scheduler);
  return offered[parity][lane ^ distance];
}

namespace switch_kernels {

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), unsigned blocks, dim3 threads, void*, Args... args) {
  const unsigned size = threads.x * threads.y;
  if (blocks == 0 || blocks > 0x7fffffffu || size > 1024 || size % host_warp::kLanes != 0) {
    throw std::runtime_error("invalid launch configuration");
  }
  blockDim = threads;
  host_warp::body = [&] { kernel(args...); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned first = 0; first < size; first += host_warp::kLanes) host_warp::run_warp(first);
  }
}

}  // namespace switch_kernels
