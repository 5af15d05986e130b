// cp.async: asynchronous copies from global to shared memory, for GPUs without TMA and rows too small for it.
#pragma once

#include <cstdint>

namespace narrows::cuda {

/// Copies 16 aligned bytes. If `valid` is false, it reads nothing and writes zeros.
__device__ __forceinline__ void cp_async_16(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

/// Copies 16 aligned bytes, or 4, or writes nothing if `condition` is false.
template <int kBytes = 16>
__device__ __forceinline__ void cp_async_if(bool condition, uint32_t to, const void* from) {
#define NARROWS_CP_ASYNC(cache)                                              \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p cp.async." cache \
               ".shared.global [%0], [%1], %3;\n}" ::"r"(to),                \
               "l"(from), "r"(int{condition}), "n"(kBytes)                   \
               : "memory")
  if constexpr (kBytes == 16) {
    NARROWS_CP_ASYNC("cg");
  } else {
    NARROWS_CP_ASYNC("ca");
  }
#undef NARROWS_CP_ASYNC
}

/// The same for 16 bytes, which become zeros unless `valid`.
__device__ __forceinline__ void cp_async_if(bool condition, uint32_t to, const void* from, bool valid) {
  asm volatile(
      "{\n.reg .pred p, ignore;\nsetp.ne.b32 p, %2, 0;\nsetp.eq.b32 ignore, %3, 0;\n"
      "@p cp.async.cg.shared.global [%0], [%1], 16, ignore;\n}" ::"r"(to),
      "l"(from), "r"(int{condition}), "r"(int{valid})
      : "memory");
}

__device__ __forceinline__ void cp_async_4(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// Makes a group of the thread's copies since its last commit. A group may be empty.
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most the thread's kPending newest groups are unfinished.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// The same for a count that the plan chooses. One over 6 waits as 6 does.
template <int kMost = 6>
__device__ __forceinline__ void cp_async_wait(int pending) {
  cp_async_wait<kMost>();
  if constexpr (kMost > 0) {
    if (__builtin_expect(pending < kMost, 0)) cp_async_wait<kMost - 1>(pending);
  }
}

__device__ __forceinline__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace narrows::cuda
