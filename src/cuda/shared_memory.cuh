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

/// If `condition` is not zero, appends to two parallel arrays and advances both addresses. The compiler would branch
/// around the pair of stores.
__device__ __forceinline__ void append_shared_if(uint32_t condition, uint32_t& value_address, float value,
                                                 uint32_t& index_address, int index) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.shared.f32 [%0], %3;\n@p st.shared.b32 [%1], %4;\n"
      "@p add.u32 %0, %0, 4;\n@p add.u32 %1, %1, 4;\n}"
      : "+r"(value_address), "+r"(index_address)
      : "r"(condition), "f"(value), "r"(index)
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
