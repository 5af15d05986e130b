// The encodings of a packed weight's scales, for the host and the GPU.
#pragma once

#include <cstdint>

#include "formats/codes.h"
#include "formats/schemes.h"

namespace narrows {

NARROWS_INLINE constexpr int scale_bytes(ScaleType type) {
  if (type == ScaleType::kNone) return 0;
  return type == ScaleType::kFloat32 ? 4 : 1;
}

/// An absent scale is 1.
NARROWS_INLINE float decode_scale(ScaleType type, const void* scales, int64_t index) {
  if (type == ScaleType::kNone) return 1;
  if (type == ScaleType::kFloat32) return static_cast<const float*>(scales)[index];
  const uint8_t byte = static_cast<const uint8_t*>(scales)[index];
  if (type == ScaleType::kInt8) return static_cast<int8_t>(byte);
  return type == ScaleType::kE8M0 ? decode_e8m0(byte) : decode_e4m3(byte);
}

NARROWS_INLINE void encode_scale(ScaleType type, void* scales, int64_t index, float scale) {
  if (type == ScaleType::kFloat32) {
    static_cast<float*>(scales)[index] = scale;
  } else if (type == ScaleType::kE8M0) {
    static_cast<uint8_t*>(scales)[index] = static_cast<uint8_t>(float_bits(scale) >> 23);
  } else if (type != ScaleType::kNone) {
    static_cast<uint8_t*>(scales)[index] =
        encode(type == ScaleType::kInt8 ? CodeType::kInt8 : CodeType::kFp8, scale, -128);
  }
}

/// Whether `scale` is finite, and `type` holds it exactly.
NARROWS_INLINE bool holds_scale(ScaleType type, float scale) {
  float stored = 0;
  encode_scale(type, &stored, 0, scale);
  return is_finite(scale) && decode_scale(type, &stored, 0) == scale;
}

}  // namespace narrows
