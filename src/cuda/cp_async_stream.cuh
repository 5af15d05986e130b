// cp.async for weights that are read once, through a pipeline whose depth the plan chooses.
#pragma once

#include "cuda/cp_async.cuh"
#include "cuda/global_memory.cuh"

namespace narrows::cuda {

/// As cp_async_16, with the evict-first hint. L2 fetches kPrefetchBytes around it, 128 or 256.
///
/// `to` should be one register plus a constant. Given a uniform addend too, ptxas 13.0 encodes the hint's descriptor in
/// an odd-numbered uniform register on sm_90.
template <int kPrefetchBytes>
__device__ __forceinline__ void cp_async_evict_first(uint32_t to, const void* from, bool valid = true) {
#define NARROWS_CP_ASYNC(prefetch)                                                                            \
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::" prefetch " [%0], [%1], 16, %2, %3;" ::"r"(to), \
               "l"(from), "r"(valid ? 16 : 0), "l"(cache_policy(CacheHint::kEvictFirst))                      \
               : "memory")
  if constexpr (kPrefetchBytes == 128) {
    NARROWS_CP_ASYNC("128B");
  } else {
    NARROWS_CP_ASYNC("256B");
  }
#undef NARROWS_CP_ASYNC
}

/// Waits for the oldest of 2 to 8 groups. With 5 or 7, it waits for one more.
__device__ __forceinline__ void cp_async_wait_for_stage(int stages) {
  // The usual depth is spared the other tests.
  if (__builtin_expect(stages == 4, 1)) return cp_async_wait<3>();
  cp_async_wait<7>();
  if (stages < 8) cp_async_wait<5>();
  if (stages < 6) cp_async_wait<3>();
  if (stages < 4) cp_async_wait<2>();
  if (stages < 3) cp_async_wait<1>();
}

}  // namespace narrows::cuda
