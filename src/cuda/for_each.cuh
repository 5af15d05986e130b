// The GPU side of for_each_index. One .cu file instantiates it for each loop body.
#pragma once

#include "core/portable.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"

namespace narrows::cuda {

template <class Body>
__global__ void for_each_kernel(const int64_t count, const __grid_constant__ Body body) {
  pdl_launch_dependents_and_wait();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}

template <class Body>
void launch_for_each(void* stream, int64_t count, const Body& body) {
  constexpr int kThreads = 256;
  launch(for_each_kernel<Body>, {ceil_div(count, kThreads), kThreads}, stream, count, body);
}

}  // namespace narrows::cuda
