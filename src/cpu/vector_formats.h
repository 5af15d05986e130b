// The conversions of formats/floats.h and formats/codes.h, a vector at a time and with the same bits.
#pragma once

#include <cstdint>

#include "cpu/simd.h"
#include "formats/codes.h"

namespace narrows::cpu::NARROWS_ISA {

/// Signed, because AVX2 compares only those.
NARROWS_INLINE I32 magnitudes(F32 values) { return bits_as<I32>(bits_as<U32>(values) & ~kSignBit); }
NARROWS_INLINE I32 are_nan(F32 values) { return magnitudes(values) > static_cast<int32_t>(kInfinityBits); }
NARROWS_INLINE U32 signs(F32 values) { return bits_as<U32>(values) & kSignBit; }

/// Elements `index` and up of a float32, bfloat16 or float16 array.
NARROWS_INLINE F32 load_floats(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return load<F32>(static_cast<const float*>(data) + index);
  const uint16_t* words = static_cast<const uint16_t*>(data) + index;
  return dtype == DType::kBFloat16 ? bits_as<F32>(load_words(words) << 16) : load_float16(words);
}

NARROWS_INLINE void store_floats(void* data, DType dtype, int64_t index, F32 values) {
  if (dtype == DType::kFloat32) return store(static_cast<float*>(data) + index, values);
  uint16_t* words = static_cast<uint16_t*>(data) + index;
  const auto bits = bits_as<U32>(values);
  const U32 nan = broadcast(~kSignBit);
  if (dtype == DType::kFloat16) return store_float16(words, bits_as<F32>(are_nan(values) ? nan : bits));
  store_words(words, (are_nan(values) ? nan : bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

/// What the lanes become when they are stored in that type.
NARROWS_INLINE F32 rounded_lanes(DType dtype, F32 values) {
  F32 narrow;
  store_floats(&narrow, dtype, 0, values);
  return load_floats(&narrow, dtype, 0);
}

/// narrow_magnitude of each lane, after saturating it at `limit`.
template <int kFractionBits, int kBias>
NARROWS_INLINE U32 narrow_magnitudes(F32 values, float limit) {
  constexpr int kDropped = 23 - kFractionBits;
  const I32 most = bits_as<I32>(broadcast(limit));
  const I32 sizes = magnitudes(values);
  const auto bits = bits_as<U32>(sizes > most ? most : sizes);
  const float anchor = power_of_two(1 - kBias + kDropped);
  const U32 subnormal = bits_as<U32>(bits_as<F32>(bits) + anchor) - float_bits(anchor);
  const U32 rounded = bits + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U);
  return sizes < (128 - kBias) << 23 ? subnormal : (rounded >> kDropped) - ((127U - kBias) << kFractionBits);
}

template <int kFractionBits, int kBias>
NARROWS_INLINE U32 widen_magnitudes(U32 fields) {
  const auto subnormal = bits_as<U32>(to_floats(fields) * power_of_two(1 - kBias - kFractionBits));
  return bits_as<I32>(fields) < 1 << kFractionBits ? subnormal
                                                   : (fields << (23 - kFractionBits)) + ((127U - kBias) << 23);
}

NARROWS_INLINE U32 encode_integers(F32 values, float lowest, float highest) {
  constexpr float kUnitLastPlace = 0x1.8p23F;  // As in round_to_int. Its low bits are zero.
  const F32 raised = values < lowest ? broadcast(lowest) : values;
  const F32 limited = raised > highest ? broadcast(highest) : raised;
  return are_nan(values) ? U32{} : bits_as<U32>(limited + kUnitLastPlace);
}

NARROWS_INLINE U32 encode_hifloat8s(F32 values) {
  const U32 first = broadcast(HiFloat8Tables::kFirst);
  const U32 last = broadcast(HiFloat8Tables::kLast);
  const U32 top = bits_as<U32>(magnitudes(values)) >> HiFloat8Tables::kShift;
  const U32 raised = top < first ? first : top;
  const U32 low = gather(hifloat8_tables().codes, (raised > last ? last : raised) - first) & 255U;
  const U32 codes = low == 0U ? low : low | (signs(values) >> 24);
  return are_nan(values) ? broadcast(uint32_t{kHiFloat8Nan}) : codes;
}

/// encode of each lane. The bits above a code are arbitrary, as they may be for decode_lanes.
NARROWS_INLINE U32 encode_lanes(CodeType type, F32 values, float lowest) {
  if (type == CodeType::kInt8 || type == CodeType::kInt4) return encode_integers(values, lowest, code_limit(type));
  if (type == CodeType::kHiFloat8) return encode_hifloat8s(values);
  if (type == CodeType::kMxFp4) return narrow_magnitudes<1, 1>(values, code_limit(type)) | (signs(values) >> 28);
  const U32 codes = narrow_magnitudes<3, 7>(values, code_limit(type)) | (signs(values) >> 24);
  return are_nan(values) ? broadcast(uint32_t{kE4M3Nan}) : codes;
}

NARROWS_INLINE F32 decode_lanes(CodeType type, U32 codes) {
  if (type == CodeType::kInt8) return to_floats(bits_as<U32>(bits_as<I32>(codes << 24) >> 24));
  if (type == CodeType::kInt4) return to_floats(bits_as<U32>(bits_as<I32>(codes << 28) >> 28));
  if (type == CodeType::kHiFloat8) return bits_as<F32>(gather(hifloat8_tables().values, (codes & 255U) * 4U));
  if (type == CodeType::kMxFp4) return bits_as<F32>(widen_magnitudes<1, 1>(codes & 7U) | ((codes & 8U) << 28));
  const U32 fields = codes & 0x7FU;
  const U32 bits = widen_magnitudes<3, 7>(fields) | ((codes & 0x80U) << 24);
  return bits_as<F32>(fields == uint32_t{kE4M3Nan} ? broadcast(kNanBits) : bits);
}

/// Read as float16, the fields of an E4M3 code give a value this many times too small.
inline constexpr float kFloat16Shrink = 256;

/// Takes codes with their signs extended. Subnormals stay subnormals, and NaN becomes NaN.
NARROWS_INLINE U16 e4m3_as_float16(U16 codes) {
  // Bit 14 starts as a copy of the sign, and must end up set for NaN alone: the only code that carries into it.
  const U16 shifted = codes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

/// The codes of a row from number `index` on, which is even for four-bit types.
NARROWS_INLINE U32 load_codes(CodeType type, const uint8_t* row, int64_t index) {
  if (codes_per_byte(type) == 1) return load_bytes(row + index);
  uint64_t pairs = 0;
  memcpy(&pairs, row + index / 2, kLanes / 2);
  const U32 lane = lane_numbers();
  const U32 words = lane < 8U ? broadcast(static_cast<uint32_t>(pairs)) : broadcast(static_cast<uint32_t>(pairs >> 32));
  return words >> (lane % 8U * 4U);
}

NARROWS_INLINE void store_codes(CodeType type, uint8_t* row, int64_t index, U32 codes) {
  if (codes_per_byte(type) == 1) return store_bytes(row + index, codes);
  using Words = uint16_t __attribute__((vector_size(kLanes)));
  using Bytes = uint8_t __attribute__((vector_size(kLanes / 2)));
  Words neighbours;
  store_bytes(&neighbours, codes & 15U);
  store(row + index / 2, __builtin_convertvector(neighbours | (neighbours >> 4), Bytes));
}

}  // namespace narrows::cpu::NARROWS_ISA
