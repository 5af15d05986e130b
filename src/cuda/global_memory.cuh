// Prefetches, and loads and stores of global memory with cache hints or predicates.
#pragma once

#include <cstdint>

#include "cuda/arch.cuh"

namespace narrows::cuda {

/// L2 eviction policies, in the encoding that `createpolicy` gives and CUTLASS lists.
enum class CacheHint : uint64_t { kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000 };

/// The operand of .L2::cache_hint. The encoding is known only from Hopper on.
__device__ __forceinline__ uint64_t cache_policy(CacheHint hint) {
  if constexpr (kArch >= 90) {
    return static_cast<uint64_t>(hint);
  } else {
    uint64_t normal;
    uint64_t first;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    return hint == CacheHint::kEvictFirst ? first : normal;
  }
}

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
      : "l"(from), "l"(cache_policy(CacheHint::kEvictFirst)), "r"(static_cast<int>(condition)));
}
__device__ __forceinline__ void load_evict_first_if(bool condition, uint2& words, const void* from) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %4, 0;\n@p ld.global.nc.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;\n}"
               : "+r"(words.x), "+r"(words.y)
               : "l"(from), "l"(cache_policy(CacheHint::kEvictFirst)), "r"(static_cast<int>(condition)));
}

/// Loads 16 aligned bytes without allocating in L1. The load is relaxed, not weak, because ptxas would sink a weak one
/// to its first use and so undo a software prefetch.
__device__ __forceinline__ void load_relaxed_no_allocate(uint32_t* words, const void* from, CacheHint hint) {
  asm volatile("ld.relaxed.cta.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from), "l"(cache_policy(hint)));
}

/// Predicated stores. The compiler would branch around a plain one, and recompute its address behind the branch.
__device__ __forceinline__ void store_global_if(bool condition, float* to, float value) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.b32 [%1], %2;\n}" ::"r"(int{condition}), "l"(to),
               "f"(value)
               : "memory");
}
__device__ __forceinline__ void store_global_if(bool condition, float* to, const float4& values) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::"r"(int{condition}),
      "l"(to), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

/// A flag between CTAs. Whoever sees the value also sees the writes that preceded its store.
__device__ __forceinline__ void store_release(uint64_t* to, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
__device__ __forceinline__ uint64_t load_acquire(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

/// Holds back the thread's later memory operations for one round trip to `address`. `above_255` is any number over 255
/// that the compiler cannot know: the byte never equals it, but the comparison has to wait for the load.
__device__ __forceinline__ void wait_for_round_trip(const uint8_t* address, int above_255) {
  uint32_t byte;
  asm volatile("ld.global.L1::no_allocate.u8 %0, [%1];" : "=r"(byte) : "l"(address));
  asm volatile("{\n.reg .pred p;\nsetp.eq.u32 p, %0, %1;\n@p nanosleep.u32 0;\n}" ::"r"(byte), "r"(above_255)
               : "memory");
}

/// Plain loads that the compiler issues where they stand, where it would otherwise sink them to their first use.
__device__ __forceinline__ void load_in_order(int32_t& word, const void* from) {
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(from));
}
__device__ __forceinline__ void load_16_in_order(uint32_t* words, const void* from) {
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}
__device__ __forceinline__ void load_16_in_order(uint32_t* words, const void* from, CacheHint hint) {
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from), "l"(cache_policy(hint)));
}

enum class L1Policy { kNoAllocate, kAllocate };

/// A predicated 16-byte load that also has L2 fetch the 256 bytes around it.
template <L1Policy kPolicy>
__device__ __forceinline__ void load_16_prefetch_256_if(bool condition, uint32_t* words, const void* from) {
#define NARROWS_LOAD_IF(hints)                                                                                    \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.global" hints ".v4.b32 {%0, %1, %2, %3}, [%4];\n}" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])                                   \
               : "l"(from), "r"(static_cast<int>(condition))                                                      \
               : "memory")
  if constexpr (kPolicy == L1Policy::kNoAllocate) {
    NARROWS_LOAD_IF(".L1::no_allocate.L2::256B");
  } else {
    NARROWS_LOAD_IF(".L2::256B");
  }
#undef NARROWS_LOAD_IF
}

/// first + row · stride as one IMAD. ptxas makes three instructions of mad.wide if `first` has other uses.
__device__ __forceinline__ const uint8_t* row_address(const uint8_t* first, uint32_t row, uint32_t stride) {
  asm("{\n.reg .u32 low, high;\nmov.b64 {low, high}, %0;\nmad.lo.cc.u32 low, %1, %2, low;\n"
      "madc.hi.u32 high, %1, %2, high;\nmov.b64 %0, {low, high};\n}"
      : "+l"(first)
      : "r"(row), "r"(stride));
  return first;
}

}  // namespace narrows::cuda
