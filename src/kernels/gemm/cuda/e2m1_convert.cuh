// Upconverts E2M1 weights to E4M3 in registers.
#pragma once

#include <cstdint>

#include "cuda/convert.cuh"

namespace narrows::gemm {

/// The eight codes of a word in CodeLayout::kFragments, times 2^(6 - shift): those of the low nibbles, and those of the
/// high ones. PRMT looks the magnitudes up in a table of eight bytes, whose exponents the shift lowers. The result is
/// exact for a shift of up to kMaxShiftInFp8, and zeros stay zeros with any.
__device__ __forceinline__ uint2 e2m1_to_e4m3(uint32_t word, uint32_t shift) {
  const uint32_t low_table = cuda::multiply_add_u32(shift, 0U - 0x08080800U, 0x6C686000U);
  const uint32_t high_table = cuda::multiply_add_u32(shift, 0U - 0x08080808U, 0x7C787470U);
  const uint32_t magnitudes = word & 0x77777777U;
  const uint32_t first = cuda::permute_bytes(low_table, high_table, magnitudes);
  const uint32_t second = cuda::permute_bytes(low_table, high_table, magnitudes >> 16);
  return {cuda::and_xor(word << 4, 0x80808080U, __byte_perm(first, second, 0x6420)),
          cuda::and_xor(word, 0x80808080U, __byte_perm(first, second, 0x7531))};
}

/// The A fragment of words_of_step. Byte `step` of shifts[0] and shifts[1] is each row's shift.
template <class Operand>
__device__ __forceinline__ Operand e2m1_step_to_e4m3(uint2 words, const uint32_t* shifts, int step) {
  const uint2 upper = e2m1_to_e4m3(words.x, __byte_perm(shifts[0], 0, 0x4440 + step));
  const uint2 lower = e2m1_to_e4m3(words.y, __byte_perm(shifts[1], 0, 0x4440 + step));
  return {{upper.x, lower.x, upper.y, lower.y}};
}

}  // namespace narrows::gemm
