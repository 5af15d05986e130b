// The integer dot products and the table lookup for any processor. portable_common.h has the other primitives.
#pragma once

#include "cpu/isa/portable_common.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kIntegerTileTokens = 2;

/// Whether a lane of a partial accumulator is two int16, one for each pair of bytes, and not one int32. Then the two
/// products of a pair must add up to an int16 too.
inline constexpr bool kNarrowPartials = true;

/// Multiplies four bytes below 128 by four signed ones in each lane, and adds the products to its partial accumulator.
NARROWS_INLINE U32 add_products(U32 partials, U32 unsigned_bytes, U32 signed_bytes) {
  const auto left = bits_as<U16>(unsigned_bytes);
  const auto even = bits_as<U16>(bits_as<I16>(bits_as<U16>(signed_bytes) << 8) >> 8);
  const auto odd = bits_as<U16>(bits_as<I16>(signed_bytes) >> 8);
  return bits_as<U32>(bits_as<U16>(partials) + (left & 255) * even + (left >> 8) * odd);
}

/// Each lane's partial accumulator as one int32, times a factor that fits int16.
NARROWS_INLINE U32 widen_partials(U32 partials, U32 factors) {
  return bits_as<U32>((bits_as<I32>(partials << 16) >> 16) + (bits_as<I32>(partials) >> 16)) * factors;
}

/// add_quads takes int8 codes plus 128. Its sums are too large by this many times the sum of the signed bytes.
inline constexpr int kQuadExcess = 128;

/// add_products for any unsigned bytes, and accumulators that are one int32 a lane.
NARROWS_INLINE U32 add_quads(U32 acc, U32 unsigned_bytes, U32 signed_bytes) {
  return acc + widen_partials(add_products(U32{}, unsigned_bytes, signed_bytes), broadcast(1U));
}

/// Multiplies two int16 by two others in each lane, all within the range of int8, and adds the products to its sum.
NARROWS_INLINE U32 add_pairs(U32 acc, U32 a, U32 b) {
  return acc + widen_partials(bits_as<U32>(bits_as<U16>(a) * bits_as<U16>(b)), broadcast(1U));
}

/// Replaces each byte, which is below 16, by that entry of a table of 16 bytes.
NARROWS_INLINE U32 look_up_bytes(const void* table, U32 indices) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  auto bytes = bits_as<Bytes>(indices);
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = static_cast<const uint8_t*>(table)[bytes[i]];
  return bits_as<U32>(bytes);
}

}  // namespace narrows::cpu::NARROWS_ISA
