// The low-bit element formats, for the host and the GPU.
#pragma once

#include <cstdint>

#include "formats/floats.h"
#include "formats/hifloat8.h"
#include "narrows/quantize.h"

namespace narrows {

inline constexpr int64_t kMxBlock = 32;
inline constexpr uint8_t kE4M3Nan = 0x7F;
inline constexpr uint8_t kE8M0Nan = 0xFF;

NARROWS_INLINE constexpr bool is_mx(CodeType type) { return type == CodeType::kMxFp8 || type == CodeType::kMxFp4; }

NARROWS_INLINE constexpr bool is_integer(CodeType type) { return type == CodeType::kInt8 || type == CodeType::kInt4; }

/// Four-bit codes share a byte, the even element in the low half.
NARROWS_INLINE constexpr int codes_per_byte(CodeType type) {
  return type == CodeType::kInt4 || type == CodeType::kMxFp4 ? 2 : 1;
}

/// Q: the magnitude that a dynamic scale maps a scale group's largest element to.
NARROWS_INLINE constexpr float code_limit(CodeType type) {
  if (type == CodeType::kInt8) return 127;
  if (type == CodeType::kInt4) return 7;
  if (type == CodeType::kHiFloat8) return 32768;
  return type == CodeType::kMxFp4 ? 6 : 448;
}

NARROWS_INLINE float decode_e4m3(uint8_t code) {
  const uint32_t fields = code & 0x7FU;
  if (fields == kE4M3Nan) return bits_float(kNanBits);
  return bits_float(float_bits(widen_magnitude<3, 7>(fields)) | ((code & 0x80U) << 24));
}

/// Saturates at ±448.
NARROWS_INLINE uint8_t encode_e4m3(float value) {
  if (is_nan(value)) return kE4M3Nan;
  const uint32_t fields = narrow_magnitude<3, 7>(smaller(magnitude_bits(value), float_bits(448)));
  return static_cast<uint8_t>(fields | ((float_bits(value) & kSignBit) >> 24));
}

NARROWS_INLINE float decode_e2m1(uint8_t code) {
  return bits_float(float_bits(widen_magnitude<1, 1>(code & 7U)) | ((code & 8U) << 28));
}

/// Saturates at ±6.
NARROWS_INLINE uint8_t encode_e2m1(float value) {
  const uint32_t fields = narrow_magnitude<1, 1>(smaller(magnitude_bits(value), float_bits(6)));
  return static_cast<uint8_t>(fields | ((float_bits(value) & kSignBit) >> 28));
}

NARROWS_INLINE float decode_e8m0(uint8_t code) {
  if (code == kE8M0Nan) return bits_float(kNanBits);
  return code == 0 ? 0x1p-127F : power_of_two(code - 127);
}

NARROWS_INLINE constexpr int decode_int4(uint8_t nibble) { return ((nibble & 15) ^ 8) - 8; }

/// The code of a value that is already divided by its scale, in the low bits of a byte. `lowest` is the smallest code
/// of an integer type: -Q with a dynamic scale, and -Q - 1 with a given one.
NARROWS_INLINE uint8_t encode(CodeType type, float value, float lowest) {
  if (is_integer(type)) {
    const int32_t code = is_nan(value) ? 0 : round_to_int(clamped(value, lowest, code_limit(type)));
    return static_cast<uint8_t>(type == CodeType::kInt4 ? code & 15 : code);
  }
  if (type == CodeType::kHiFloat8) return encode_hifloat8(value);
  return type == CodeType::kMxFp4 ? encode_e2m1(value) : encode_e4m3(value);
}

NARROWS_INLINE float decode(CodeType type, uint8_t code) {
  if (type == CodeType::kInt8) return static_cast<int8_t>(code);
  if (type == CodeType::kInt4) return static_cast<float>(decode_int4(code));
  if (type == CodeType::kHiFloat8) return decode_hifloat8(code);
  return type == CodeType::kMxFp4 ? decode_e2m1(code) : decode_e4m3(code);
}

/// Code number `index` of a row of codes.
NARROWS_INLINE uint8_t load_code(CodeType type, const uint8_t* row, int64_t index) {
  return codes_per_byte(type) == 1 ? row[index] : (row[index / 2] >> (index % 2 * 4)) & 15;
}

}  // namespace narrows
