// Upconverts int4 weights to int8 in registers.
#pragma once

#include <cstdint>

#include "cuda/convert.cuh"

namespace narrows::gemm {

/// Turns four codes, stored plus 8 in the low nibbles of a word, into int8 times an integer scale. One IMAD serves all
/// four: each byte ends as code · scale + 128, within 0 to 255, so no carry is left between them.
class Int4ToInt8 {
 public:
  __device__ __forceinline__ Int4ToInt8() : Int4ToInt8(1) {}
  __device__ __forceinline__ explicit Int4ToInt8(int scale)
      : scale_(scale), offset_(0x80808080U - scale_ * 0x08080808U) {}

  __device__ __forceinline__ uint32_t operator()(uint32_t word) const {
    // Left to itself, the compiler factors the scale out of the offset, which costs an addition a word.
    return cuda::multiply_add_u32(word & 0x0F0F0F0FU, scale_, offset_) ^ 0x80808080U;
  }

 private:
  uint32_t scale_;
  uint32_t offset_;
};

/// Sixteen times the four codes in a word's high nibbles, as int8.
__device__ __forceinline__ uint32_t int4_times_16(uint32_t word) {
  return cuda::and_xor(word, 0xF0F0F0F0U, 0x80808080U);
}

/// The words of a thread's two rows for one of a K block's four steps, in CodeLayout::kFragments.
__device__ __forceinline__ uint2 words_of_step(const uint4 (&codes)[2], int step) {
  const auto word = [&](const uint4& row) { return step == 0 ? row.x : step == 1 ? row.y : step == 2 ? row.z : row.w; };
  return {word(codes[0]), word(codes[1])};
}

/// The A fragment of those words. `upper` and `lower` convert the two rows.
template <class Operand>
__device__ __forceinline__ Operand upconvert(uint2 words, const Int4ToInt8& upper, const Int4ToInt8& lower) {
  return {{upper(words.x), lower(words.y), upper(words.x >> 4), lower(words.y >> 4)}};
}

template <class Operand>
__device__ __forceinline__ Operand upconvert_times_16(uint2 words) {
  return {{int4_times_16(words.x << 4), int4_times_16(words.y << 4), int4_times_16(words.x), int4_times_16(words.y)}};
}

}  // namespace narrows::gemm
