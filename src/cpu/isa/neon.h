// The vector primitives of portable.h for AArch64 with the dot product instructions, and with or without i8mm.
#pragma once

#include <arm_neon.h>

#include "cpu/isa/portable_common.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kIntegerTileTokens = 4;
inline constexpr bool kNarrowPartials = false;

NARROWS_INLINE U32 add_products(U32 partials, U32 unsigned_bytes, U32 signed_bytes) {
  return bits_as<U32>(
      vdotq_s32(bits_as<int32x4_t>(partials), bits_as<int8x16_t>(unsigned_bytes), bits_as<int8x16_t>(signed_bytes)));
}

NARROWS_INLINE U32 widen_partials(U32 partials, U32 factors) { return partials * factors; }

#ifdef __ARM_FEATURE_MATMUL_INT8
inline constexpr int kQuadExcess = 128;

NARROWS_INLINE U32 add_quads(U32 acc, U32 unsigned_bytes, U32 signed_bytes) {
  return bits_as<U32>(
      vusdotq_s32(bits_as<int32x4_t>(acc), bits_as<uint8x16_t>(unsigned_bytes), bits_as<int8x16_t>(signed_bytes)));
}
#else
/// Only i8mm multiplies unsigned by signed bytes. Without it, the codes lose their 128 first.
inline constexpr int kQuadExcess = 0;

NARROWS_INLINE U32 add_quads(U32 acc, U32 unsigned_bytes, U32 signed_bytes) {
  return add_products(acc, unsigned_bytes ^ 0x80808080U, signed_bytes);
}
#endif

NARROWS_INLINE U32 add_pairs(U32 acc, U32 a, U32 b) {
  return bits_as<U32>(vpadalq_s16(bits_as<int32x4_t>(acc), bits_as<int16x8_t>(bits_as<U16>(a) * bits_as<U16>(b))));
}

NARROWS_INLINE U32 look_up_bytes(const void* table, U32 indices) {
  return bits_as<U32>(vqtbl1q_u8(load<uint8x16_t>(table), bits_as<uint8x16_t>(indices)));
}

}  // namespace narrows::cpu::NARROWS_ISA
