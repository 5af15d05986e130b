// The vector primitives for any processor, in 16-byte vectors, but for the integer dot products and the table
// lookup. This file and portable.h say what each does; the headers of the other instruction sets define the same names.
#pragma once

#define NARROWS_VECTOR_BYTES 16
#include "cpu/isa/vectors.h"
#include "formats/floats.h"

namespace narrows::cpu::NARROWS_ISA {

/// The register tile of the integer GEMMs: vectors of weight rows, by kIntegerTileTokens.
inline constexpr int kNBlockVectors = 4;
/// The tokens of a float32 register tile, which has two vectors of accumulators for each.
inline constexpr int kFloatTileTokens = 4;

/// a · b + c, rounded once or twice.
NARROWS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

NARROWS_INLINE F32 square_root(F32 values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

/// Four floats, repeated to fill a vector.
NARROWS_INLINE F32 repeat_four(const float* from) { return load<F32>(from); }

/// One element for each lane: loads extend its sign, and stores keep the low bits.
NARROWS_INLINE U32 load_bytes(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), U32);
}

NARROWS_INLINE void store_bytes(void* to, U32 lanes) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(lanes, Bytes));
}

NARROWS_INLINE U32 load_words(const void* from) {
  using Words = int16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Words>(from), U32);
}

NARROWS_INLINE void store_words(void* to, U32 lanes) {
  using Words = uint16_t __attribute__((vector_size(2 * kLanes)));
  store(to, __builtin_convertvector(lanes, Words));
}

/// The same as load_bytes, for 16-bit lanes.
NARROWS_INLINE U16 load_bytes_as_words(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Bytes>(from), U16);
}

NARROWS_INLINE F32 load_float16(const void* from) {
  const U32 codes = load_words(from);
  const U32 fields = codes & 0x7FFFU;
  const U32 normal = fields >= 0x7C00U ? (fields << 13) | kInfinityBits : (fields << 13) + (112U << 23);
  const U32 magnitude = fields < 0x400U ? bits_as<U32>(to_floats(fields) * 0x1p-24F) : normal;
  return bits_as<F32>(magnitude | (codes & kSignBit));
}

/// Rounds to nearest, ties to even.
NARROWS_INLINE void store_float16(void* to, F32 values) {
  for (int lane = 0; lane < kLanes; ++lane) store_float(to, DType::kFloat16, lane, values[lane]);
}

/// The first (0) or second (1) half of a vector of float16.
template <int kHalf>
NARROWS_INLINE F32 widen_float16(U16 codes) {
  return load_float16(reinterpret_cast<const uint16_t*>(&codes) + kHalf * kLanes);
}

/// The four bytes at each of the byte offsets.
NARROWS_INLINE U32 gather(const void* table, U32 offsets) {
  U32 lanes = {};
  for (int lane = 0; lane < kLanes; ++lane)
    lanes[lane] = load<uint32_t>(static_cast<const char*>(table) + offsets[lane]);
  return lanes;
}

/// Of lanes that are not negative.
NARROWS_INLINE uint32_t largest_lane(I32 lanes) {
  return larger(larger(lanes[0], lanes[1]), larger(lanes[2], lanes[3]));
}

}  // namespace narrows::cpu::NARROWS_ISA
