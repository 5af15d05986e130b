// Conversions and arithmetic on several 8-bit or 16-bit values packed in one register.
#pragma once

#include <cstdint>

#include "cuda/arch.cuh"
#include "formats/codes.h"

namespace narrows::cuda {

/// Two bfloat16 or float16 values in a word, `low` first in memory.
template <DType kType>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

__device__ __forceinline__ uint32_t pack_pair(DType type, float low, float high) {
  return type == DType::kBFloat16 ? pack_pair<DType::kBFloat16>(low, high) : pack_pair<DType::kFloat16>(low, high);
}

template <DType kType>
__device__ __forceinline__ float2 unpack_pair(uint32_t word) {
  if constexpr (kType == DType::kBFloat16) {
    return {bits_float(word << 16), bits_float(word & 0xFFFF0000U)};
  } else {
    return {decode_float16(static_cast<uint16_t>(word)), decode_float16(static_cast<uint16_t>(word >> 16))};
  }
}

__device__ __forceinline__ uint32_t float16_pair_as_bfloat16(uint32_t word) {
  const float2 values = unpack_pair<DType::kFloat16>(word);
  return pack_pair<DType::kBFloat16>(values.x, values.y);
}

/// The same bytes as encode_e4m3 gives.
__device__ __forceinline__ uint32_t pack_e4m3_pair(float low, float high) {
  if constexpr (kHasFp8) {
    uint16_t codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  } else {
    return encode_e4m3(low) | uint32_t{encode_e4m3(high)} << 8;
  }
}

/// The E4M3 codes in the high byte of each half, with their fields moved into float16's. That gives each value times
/// 2^-8, subnormals included. Without kKeepNan, the NaN code counts as 480.
template <bool kKeepNan = true>
__device__ __forceinline__ uint32_t tiny_e4m3_pair(uint32_t word) {
  const uint32_t fields = word >> 1 & 0x3F803F80U;
  const uint32_t pair = fields | (word & 0x80008000U);
  return kKeepNan ? pair | ((fields + 0x00800080U) & 0x40004000U) : pair;
}

__device__ __forceinline__ uint32_t e4m3_pair_as_float16(uint16_t codes) {
  uint32_t pair;
  if constexpr (kHasFp8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  } else {
    constexpr uint32_t kTwoTo8 = 0x5C005C00U;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(tiny_e4m3_pair(__byte_perm(codes, 0, 0x1100))), "r"(kTwoTo8));
  }
  return pair;
}

__device__ __forceinline__ float2 unpack_e4m3_pair(uint16_t codes) {
  return unpack_pair<DType::kFloat16>(e4m3_pair_as_float16(codes));
}

/// Unlike a shift, this costs nothing before an instruction that can read either half of a register.
__device__ __forceinline__ ushort2 split_word(uint32_t word) {
  ushort2 halves;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves.x), "=h"(halves.y) : "r"(word));
  return halves;
}

/// Arithmetic on both halves of a word, rounded once. Denormals are kept.
__device__ __forceinline__ uint32_t multiply_add_bfloat16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}
__device__ __forceinline__ uint32_t multiply_bfloat16(uint32_t a, uint32_t b) {
  if constexpr (kArch >= 90) {
    uint32_t product;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
  } else {
    return multiply_add_bfloat16(a, b, 0x80008000U);  // Adding -0 keeps the sign of a zero product.
  }
}

template <DType kType>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (kType == DType::kBFloat16) return multiply_bfloat16(a, b);
  uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}
template <DType kType>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kType == DType::kBFloat16) return multiply_add_bfloat16(a, b, c);
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
template <DType kType>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  if constexpr (kType == DType::kBFloat16 && kArch < 90) {
    difference = multiply_add_bfloat16(b, 0xBF80BF80U, a);
  } else if constexpr (kType == DType::kBFloat16) {
    asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  } else {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  }
  return difference;
}

/// A word with `half` in both halves. That is free before an instruction that can read either half of a register.
__device__ __forceinline__ uint32_t repeat_half(uint16_t half) {
  uint32_t word;
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(half));
  return word;
}

/// (a & b) ^ c as one LOP3. The compiler makes two of it when b and c are constants.
__device__ __forceinline__ uint32_t and_xor(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

/// a · b + c as one IMAD, where the compiler would otherwise refactor the expression.
__device__ __forceinline__ uint32_t multiply_add_u32(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

/// As __byte_perm, but a selector with 8 added gives the sign of its byte in all bits.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

/// Transposes an 8 × 8 matrix of 16-bit elements that a warp holds in the accumulator layout, a pair in each lane.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace narrows::cuda
