// Prefetches, and loads from global memory with cache hints.
#pragma once

#include <cstdint>

namespace narrows::cuda {

/// L2 eviction policies, in the encoding that `createpolicy` gives and CUTLASS lists.
enum class CacheHint : uint64_t { kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000 };

/// Safe before pdl_wait, since every write goes through L2.
__device__ __forceinline__ void prefetch_to_l2(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

/// Only for memory that no running kernel writes.
__device__ __forceinline__ void prefetch_to_l1(const void* data) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
}

/// Predicated read-only loads that land directly in `words`. With a branch, or with no condition, the compiler adds
/// register moves, which stall until the load returns.
__device__ __forceinline__ void load_evict_first_if(bool condition, uint4& words, const void* from) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %6, 0;\n@p ld.global.nc.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;\n}"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "l"(static_cast<uint64_t>(CacheHint::kEvictFirst)), "r"(static_cast<int>(condition)));
}
__device__ __forceinline__ void load_evict_first_if(bool condition, uint2& words, const void* from) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %4, 0;\n@p ld.global.nc.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;\n}"
               : "+r"(words.x), "+r"(words.y)
               : "l"(from), "l"(static_cast<uint64_t>(CacheHint::kEvictFirst)), "r"(static_cast<int>(condition)));
}

/// Holds back the thread's later memory operations for one round trip to `address`. `above_255` is any number over 255
/// that the compiler cannot know: the byte never equals it, but the comparison has to wait for the load.
__device__ __forceinline__ void wait_for_round_trip(const uint8_t* address, int above_255) {
  uint32_t byte;
  asm volatile("ld.global.L1::no_allocate.u8 %0, [%1];" : "=r"(byte) : "l"(address));
  asm volatile("{\n.reg .pred p;\nsetp.eq.u32 p, %0, %1;\n@p nanosleep.u32 0;\n}" ::"r"(byte), "r"(above_255)
               : "memory");
}

}  // namespace narrows::cuda
