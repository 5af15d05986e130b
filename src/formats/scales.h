// How a scale group's largest magnitude becomes its scale, for the host and the GPU.
#pragma once

#include <cstdint>

#include "formats/codes.h"

namespace narrows {

/// `dtype` is float32 or float16, or uint8 for the E8M0 scales of the MX types.
struct ScaleRule {
  CodeType type = CodeType::kInt8;
  DType dtype = DType::kFloat32;
  bool round_up = false;
};

/// The smallest power of two that is at least the normal number `value`.
NARROWS_INLINE float ceil_to_power_of_two(float value) {
  return bits_float((float_bits(value) + 0x7FFFFFU) & kInfinityBits);
}

NARROWS_INLINE float mx_scale(const ScaleRule& rule, uint32_t largest_bits) {
  if (rule.round_up) {
    const float ratio = bits_float(largest_bits) / code_limit(rule.type);
    return ratio <= 0x1p-127F ? 0x1p-127F : ceil_to_power_of_two(larger(ratio, 0x1p-126F));
  }
  const int largest_exponent = rule.type == CodeType::kMxFp8 ? 8 : 2;
  return decode_e8m0(static_cast<uint8_t>(larger(static_cast<int>(largest_bits >> 23) - largest_exponent, 0)));
}

/// The scale of a scale group, given the largest of its magnitude_bits. A NaN scale means that the scale group's codes
/// are zero.
NARROWS_INLINE float dynamic_scale(const ScaleRule& rule, uint32_t largest_bits) {
  if (largest_bits >= kInfinityBits) return bits_float(kNanBits);
  if (is_mx(rule.type)) return mx_scale(rule, largest_bits);
  const float ratio = bits_float(largest_bits) / code_limit(rule.type);
  if (rule.dtype == DType::kFloat16) return larger(decode_float16(encode_float16(ratio)), 0x1p-24F);
  const float scale = larger(ratio, 0x1p-126F);
  return rule.round_up ? ceil_to_power_of_two(scale) : scale;
}

/// Stores a result of dynamic_scale, which `dtype` holds exactly.
NARROWS_INLINE void store_scale(void* scales, DType dtype, int64_t index, float scale) {
  if (dtype == DType::kUInt8) {
    static_cast<uint8_t*>(scales)[index] = static_cast<uint8_t>(float_bits(scale) >> 23);
  } else {
    store_float(scales, dtype, index, scale);
  }
}

NARROWS_INLINE float load_scale(const void* scales, DType dtype, int64_t index) {
  if (dtype == DType::kUInt8) return decode_e8m0(static_cast<const uint8_t*>(scales)[index]);
  return load_float(scales, dtype, index);
}

}  // namespace narrows
