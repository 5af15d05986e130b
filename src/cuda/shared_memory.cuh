// Stores to shared memory through 32-bit addresses, and the state of a multi-stage pipeline there.
#pragma once

#include <cstdint>

namespace narrows::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, const uint4& words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

/// A predicated store. A plain `if` could become a dynamic index into the caller's registers, and so local memory.
__device__ __forceinline__ void store_shared_if(bool condition, uint32_t address, const uint4& words) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.shared.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(static_cast<int>(condition))
               : "memory");
}

/// A stage of a circular buffer, and the phase bit that flips each time the buffer wraps.
struct PipelineState {
  int index = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++index == stages) {
      index = 0;
      phase ^= 1;
    }
  }
};

}  // namespace narrows::cuda
