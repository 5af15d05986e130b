// From a quantized KV token's codes and scales to bfloat16, in registers.
#pragma once

#include "cuda/convert.cuh"
#include "ops/sparse_mla/params.h"

namespace narrows::mla {

/// What a masked token reads. It dequantizes to zeros in every encoding.
static __device__ const uint4 kZeroToken[2 * kMlaMaxDims / 16] = {};

/// FP4 is dequantized to its values × 2^-kFp4Shift, which saves a multiplication. The softmax compensates exactly.
inline constexpr int kFp4Shift = 8;

/// A bfloat16x2 from an E8M0 code in the low byte of each half.
__device__ __forceinline__ uint32_t e8m0_scale_pair(uint32_t exponents) {
  // Code 0 is a denormal. Code 255 becomes infinity here, and infinity × 0 makes the NaN that it stands for.
  const uint32_t pair = __vmaxu2(exponents << 7, 0x00400040U);
  return cuda::multiply_add_bfloat16(pair, 0, pair);
}

/// Eight E4M3 codes times a scale: float32 bits for V3.2, and otherwise a bfloat16x2 with the scale twice.
template <CacheEncoding kEncoding>
__device__ __forceinline__ uint4 dequantize_e4m3(uint32_t low, uint32_t high, uint32_t scale) {
  const auto pair = [&](uint16_t codes) {
    const float2 values = cuda::unpack_e4m3_pair(codes);
    if constexpr (kEncoding == CacheEncoding::kV32Fp8) {
      return cuda::pack_pair<DType::kBFloat16>(values.x * bits_float(scale), values.y * bits_float(scale));
    }
    return cuda::multiply_bfloat16(cuda::pack_pair<DType::kBFloat16>(values.x, values.y), scale);
  };
  const ushort2 first = cuda::split_word(low);
  const ushort2 second = cuda::split_word(high);
  return {pair(first.x), pair(first.y), pair(second.x), pair(second.y)};
}

/// What dequantize_e2m1 takes for a group's scale.
__device__ __forceinline__ uint32_t e2m1_scale_pair(float scale) {
  scale *= 0x1p126F / (1 << kFp4Shift);
  return cuda::pack_pair<DType::kBFloat16>(scale, scale);
}

/// Eight E2M1 codes times a scale.
__device__ __forceinline__ uint4 dequantize_e2m1(uint32_t codes, uint32_t scale) {
  const auto pair = [&](int byte) {
    // Each 16-bit element gets a code in bits 4 to 7, below eight copies of its sign.
    const uint32_t extended = cuda::permute_bytes(codes << 4, codes, 0xC480 + 0x1111 * byte);
    // With its sign at bit 15 and the rest from bit 6 on, a code is the bfloat16 of a value 2^126 times smaller.
    return cuda::multiply_bfloat16(extended << 2 & 0x81C081C0U, scale);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace narrows::mla
