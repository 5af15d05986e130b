// Prefetching a range of memory with one instruction.
#pragma once

namespace narrows::cuda {

/// The address and the size are multiples of 16. As prefetch_to_l2, it is safe before pdl_wait.
__device__ __forceinline__ void bulk_prefetch_to_l2(const void* data, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

}  // namespace narrows::cuda
