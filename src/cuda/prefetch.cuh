// Requests for memory that a thread will load later.
#pragma once

namespace narrows::cuda {

/// Safe before the previous kernel has finished, since every write passes through L2.
__device__ __forceinline__ void prefetch_to_l2(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

/// Only for memory that no running kernel writes.
__device__ __forceinline__ void prefetch_to_l1(const void* data) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
}

}  // namespace narrows::cuda
