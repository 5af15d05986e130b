// Asm statements that keep the compiler from moving or rematerializing a computation.
#pragma once

#include <cstdint>
#include <type_traits>

namespace narrows::cuda {

/// Makes the compiler compute `value` here, and forget how it was derived.
template <class T>
__device__ __forceinline__ void make_opaque(T& value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

/// `value` itself, which not even ptxas can compute again, and so keeps in a register. The whole warp calls this.
__device__ __forceinline__ uint32_t pin(uint32_t value) { return __shfl_xor_sync(0xFFFFFFFFU, value, 0); }

/// An addition that stays where it is written. With an addend of zero that ptxas cannot know, it is a register copy at
/// a fixed point of the instruction schedule.
__device__ __forceinline__ void add_volatile(uint32_t& word, uint32_t addend) {
  asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(addend));
}

/// No use of these registers moves across this point. Asynchronous MMAs need that for their operands and accumulators.
template <class Word, int kWords>
__device__ __forceinline__ void fence_operand(Word (&words)[kWords]) {
#pragma unroll
  for (Word& word : words) {
    if constexpr (std::is_same_v<Word, float>) {
      asm volatile("" : "+f"(word)::"memory");
    } else {
      asm volatile("" : "+r"(word)::"memory");
    }
  }
}

/// make_opaque for a pointer, except that the compiler is still free to schedule the computation.
template <class T>
__device__ __forceinline__ void make_opaque_movable(T*& pointer) {
  asm("" : "+l"(pointer));
}

}  // namespace narrows::cuda
