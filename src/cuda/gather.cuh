// Fetching scattered rows, each of which is too small to be worth a request to the copy engine.
#pragma once

#include <cstdint>

#include "cuda/tma.cuh"

namespace narrows::cuda {

/// Starts to copy 16 aligned bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_piece(uint32_t to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

/// The same for four bytes.
__device__ __forceinline__ void copy_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void wait_for_pieces() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Makes one arrival once all pieces that this thread has asked for are in.
__device__ __forceinline__ void arrive_after_pieces(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

/// Loads what this kernel does not write, and what L2 may drop first. Being predicated, these keep to the registers
/// that they are given. With a branch or without a condition, the compiler moves the words, and so waits for them.
__device__ __forceinline__ void load_once_if(bool condition, uint4& words, const void* from) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %6, 0;\n@p ld.global.nc.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;\n}"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "l"(static_cast<uint64_t>(Reuse::kNone)), "r"(static_cast<int>(condition)));
}
__device__ __forceinline__ void load_once_if(bool condition, uint2& words, const void* from) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %4, 0;\n@p ld.global.nc.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;\n}"
               : "+r"(words.x), "+r"(words.y)
               : "l"(from), "l"(static_cast<uint64_t>(Reuse::kNone)), "r"(static_cast<int>(condition)));
}

}  // namespace narrows::cuda
