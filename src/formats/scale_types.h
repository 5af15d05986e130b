// The encodings of a packed weight's scales, for the host and the GPU.
#pragma once

#include <cstdint>

#include "formats/codes.h"
#include "formats/schemes.h"

namespace narrows {

NARROWS_INLINE constexpr int scale_bytes(ScaleType type) {
  if (type == ScaleType::kNone) return 0;
  if (type == ScaleType::kFloat16) return 2;
  return type == ScaleType::kFloat32 ? 4 : 1;
}

/// E2M1 codes stay normal E4M3 numbers under scales that lie up to this many binades below their row's largest.
inline constexpr int kMaxShiftInFp8 = 11;

/// An absent scale is 1, and a right shift past 126 counts as 0.
NARROWS_INLINE float decode_scale(ScaleType type, const void* scales, int64_t index) {
  if (type == ScaleType::kNone) return 1;
  if (type == ScaleType::kFloat32) return static_cast<const float*>(scales)[index];
  if (type == ScaleType::kFloat16) return decode_float16(static_cast<const uint16_t*>(scales)[index]);
  const uint8_t byte = static_cast<const uint8_t*>(scales)[index];
  if (type == ScaleType::kRightShift) return byte > 126 ? 0 : power_of_two(-byte);
  if (type == ScaleType::kInt8) return static_cast<int8_t>(byte);
  return type == ScaleType::kE8M0 ? decode_e8m0(byte) : decode_e4m3(byte);
}

/// Of a power of two from 2^-127 up.
NARROWS_INLINE int exponent_of_e8m0(float scale) { return static_cast<int>(float_bits(scale) >> 23) - 127; }

/// A float16 or a right shift holds scale · 2^-exponent. E4M3 scales have no sign.
NARROWS_INLINE void encode_scale(ScaleType type, void* scales, int64_t index, float scale, int exponent = 0) {
  auto* bytes = static_cast<uint8_t*>(scales);
  if (type == ScaleType::kFloat32) {
    static_cast<float*>(scales)[index] = scale;
  } else if (type == ScaleType::kFloat16) {
    static_cast<uint16_t*>(scales)[index] = encode_float16(ldexpf(scale, -exponent));
  } else if (type == ScaleType::kRightShift) {
    bytes[index] = static_cast<uint8_t>(exponent - exponent_of_e8m0(scale));
  } else if (type == ScaleType::kE8M0) {
    bytes[index] = static_cast<uint8_t>(float_bits(scale) >> 23);
  } else if (type == ScaleType::kE4M3) {
    bytes[index] = encode_e4m3(fabsf(scale));
  } else if (type == ScaleType::kInt8) {
    bytes[index] = encode(CodeType::kInt8, scale, -128);
  }
}

/// The inverse of encode_scale.
NARROWS_INLINE float restore_scale(ScaleType type, const void* scale, int exponent) {
  if (type == ScaleType::kRightShift) {
    return decode_e8m0(static_cast<uint8_t>(exponent + 127 - *static_cast<const uint8_t*>(scale)));
  }
  return type == ScaleType::kFloat16 ? ldexpf(decode_scale(type, scale, 0), exponent) : decode_scale(type, scale, 0);
}

/// Whether `scale` is finite, and `type` holds it exactly.
NARROWS_INLINE bool holds_scale(ScaleType type, float scale, int exponent = 0) {
  if (type == ScaleType::kFloat16)
    return ldexpf(decode_float16(encode_float16(ldexpf(scale, -exponent))), exponent) == scale;
  float stored = 0;
  encode_scale(type, &stored, 0, scale);
  return is_finite(scale) && decode_scale(type, &stored, 0) == scale;
}

}  // namespace narrows
