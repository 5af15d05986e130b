// The vector primitives of portable.h for AVX2 with FMA, F16C and AVX-VNNI.
#pragma once

#include "cpu/isa/avx_common.h"

namespace narrows::cpu::NARROWS_ISA {

/// Twelve sums cover the dot product's latency, and with their operands they fill the 16 registers.
inline constexpr int kIntegerTileTokens = 6;
inline constexpr bool kNarrowPartials = false;

NARROWS_INLINE U32 add_products(U32 partials, U32 unsigned_bytes, U32 signed_bytes) {
  // As in avx512_vnni.h. Without the prefix the assembler would choose AVX-512's encoding.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(partials) : "x"(unsigned_bytes), "x"(signed_bytes));
  return partials;
}

NARROWS_INLINE U32 widen_partials(U32 partials, U32 factors) { return partials * factors; }

NARROWS_INLINE U32 add_quads(U32 acc, U32 unsigned_bytes, U32 signed_bytes) {
  return add_products(acc, unsigned_bytes, signed_bytes);
}

NARROWS_INLINE U32 add_pairs(U32 acc, U32 a, U32 b) {
  return acc + bits_as<U32>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
}

}  // namespace narrows::cpu::NARROWS_ISA
