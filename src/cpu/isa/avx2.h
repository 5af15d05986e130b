// The vector primitives of portable.h for AVX2 with FMA and F16C.
#pragma once

#include "cpu/isa/avx_common.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kIntegerTileTokens = 4;
inline constexpr bool kNarrowPartials = true;

/// Keeps GCC from regrouping a chain of additions into a tree, for which it runs out of registers.
NARROWS_INLINE U32 in_order(U32 acc) {
  asm("" : "+x"(acc));
  return acc;
}

NARROWS_INLINE U32 add_products(U32 partials, U32 unsigned_bytes, U32 signed_bytes) {
  const __m256i pairs = _mm256_maddubs_epi16(bits_as<__m256i>(unsigned_bytes), bits_as<__m256i>(signed_bytes));
  return in_order(bits_as<U32>(bits_as<U16>(partials) + bits_as<U16>(pairs)));
}

NARROWS_INLINE U32 widen_partials(U32 partials, U32 factors) {
  const U32 both_halves = (factors & 0xFFFFU) | (factors << 16);
  return bits_as<U32>(_mm256_madd_epi16(bits_as<__m256i>(partials), bits_as<__m256i>(both_halves)));
}

NARROWS_INLINE U32 add_quads(U32 acc, U32 unsigned_bytes, U32 signed_bytes) {
  const __m256i pairs = _mm256_maddubs_epi16(bits_as<__m256i>(unsigned_bytes), bits_as<__m256i>(signed_bytes));
  return in_order(acc + widen_partials(bits_as<U32>(pairs), broadcast(1U)));
}

NARROWS_INLINE U32 add_pairs(U32 acc, U32 a, U32 b) {
  return in_order(acc + bits_as<U32>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b))));
}

}  // namespace narrows::cpu::NARROWS_ISA
