// Named barriers, which synchronize some of a CTA's warps. Each kernel lists its barriers in one enum, starting at 1,
// since __syncthreads uses barrier 0.
#pragma once

#include <cstdint>
#include <type_traits>

namespace narrows::cuda {

inline constexpr int kNamedBarriers = 16;

/// __syncthreads for warps that reach it in different branches.
__device__ __forceinline__ void syncthreads_unaligned() { asm volatile("barrier.sync 0;" ::: "memory"); }

template <auto kId>
__device__ __forceinline__ void named_barrier_sync(int threads) {
  static_assert(std::is_enum_v<decltype(kId)>);
  asm volatile("bar.sync %0, %1;" ::"n"(static_cast<int>(kId)), "r"(threads) : "memory");
}

/// Arrives without waiting.
template <auto kId>
__device__ __forceinline__ void named_barrier_arrive(int threads) {
  static_assert(std::is_enum_v<decltype(kId)>);
  asm volatile("bar.arrive %0, %1;" ::"n"(static_cast<int>(kId)), "r"(threads) : "memory");
}

/// The same two for an id chosen at run time, which all the threads must agree on.
template <class Id>
__device__ __forceinline__ void named_barrier_sync(Id id, int threads) {
  static_assert(std::is_enum_v<Id>);
  asm volatile("bar.sync %0, %1;" ::"r"(static_cast<uint32_t>(id)), "r"(threads) : "memory");
}
template <class Id>
__device__ __forceinline__ void named_barrier_arrive(Id id, int threads) {
  static_assert(std::is_enum_v<Id>);
  asm volatile("bar.arrive %0, %1;" ::"r"(static_cast<uint32_t>(id)), "r"(threads) : "memory");
}

/// Synchronizes, and returns whether `condition` held in any of the threads.
template <auto kId>
__device__ __forceinline__ bool named_barrier_any(bool condition, int threads) {
  static_assert(std::is_enum_v<decltype(kId)>);
  uint32_t any;
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\nbar.red.or.pred p, %2, %3, p;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(any)
               : "r"(static_cast<int>(condition)), "n"(static_cast<int>(kId)), "r"(threads)
               : "memory");
  return any != 0;
}

}  // namespace narrows::cuda
