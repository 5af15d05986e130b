// The parts of `encode(value / scale)`, in few enough instructions to keep up with memory. The bits are the same.
#pragma once

#include "cuda/math.cuh"
#include "cuda/vectors.cuh"
#include "formats/scales.h"

namespace narrows::cuda {

/// Divides many values by one scale, with correct rounding.
class Divider {
 public:
  __device__ explicit Divider(float scale) : scale_(scale), reciprocal_(1 / scale) {}

  /// Whether no step of `quick` can overflow, or underflow in a way that changes a code.
  static __device__ bool is_quick(float scale) { return scale >= 0x1p-60F && scale <= 0x1p60F; }
  __device__ bool can_be_quick() const { return is_quick(scale_); }

  /// A product with the rounded reciprocal, corrected once by its exact residual, is the rounded quotient (Markstein).
  /// The signs are arranged so that -0 stays -0.
  __device__ __forceinline__ float quick(float value) const {
    const float estimate = __fmul_rn(value, reciprocal_);
    return fmaf(-fmaf(estimate, scale_, -value), reciprocal_, estimate);
  }

  /// For a scale that is a power of two.
  __device__ __forceinline__ float exact(float value) const { return value * reciprocal_; }

  /// Brings a value of any size into the range of `quick`. It saturates all the same.
  __device__ __forceinline__ float bounded(float value) const { return clamp_magnitude(value, scale_ * 0x1p40F); }

 private:
  float scale_;
  float reciprocal_;
};

/// The HiFloat8 code for each value of a float's top 13 bits, where NaN arrives as all ones.
struct HiFloat8ByTopBits {
  uint8_t codes[1 << 13] = {};

  constexpr HiFloat8ByTopBits() {
    constexpr uint32_t kSign = 1 << 12;
    for (uint32_t top = 0; top < kSign; ++top) {
      const uint8_t low =
          kHiFloat8Tables.codes[clamped(top, HiFloat8Tables::kFirst, HiFloat8Tables::kLast) - HiFloat8Tables::kFirst];
      const bool nan = top > kInfinityBits >> HiFloat8Tables::kShift;
      codes[top] = nan ? kHiFloat8Nan : low;
      codes[kSign + top] = nan ? kHiFloat8Nan : low == 0 ? 0 : low | 0x80;
    }
  }
};
static __device__ const HiFloat8ByTopBits kHiFloat8ByTopBits;

/// The low bytes of four words.
__device__ __forceinline__ uint32_t join_bytes(const uint32_t (&words)[4]) {
  return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

/// Four E2M1 codes, one a byte.
__device__ __forceinline__ uint32_t encode_e2m1_quad(const float* values) {
  float rounded[4];
  uint32_t signs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Adding 2^22 times the binade leaves one fraction bit. At a 64th of its value, E4M3 then has E2M1's fields.
    const float magnitude = fminf(fabsf(values[i]), 6);
    const float binade = bits_float(float_bits(fmaxf(magnitude, 1)) & kInfinityBits);
    rounded[i] = fmaf(binade, -0x1p22F, fmaf(binade, 0x1p22F, magnitude)) * 0x1p-6F;
    signs[i] = float_bits(values[i]);
  }
  const uint32_t fields = pack_e4m3_pair(rounded[0], rounded[1]) | pack_e4m3_pair(rounded[2], rounded[3]) << 16;
  const uint32_t tops =
      __byte_perm(__byte_perm(signs[0], signs[1], 0x73), __byte_perm(signs[2], signs[3], 0x73), 0x5410);
  return fields >> 2 | (tops >> 4 & 0x08080808U);
}

/// Four codes, one a byte. With a dynamic scale, no quotient is a NaN.
template <CodeType kCode, bool kDynamic>
__device__ __forceinline__ uint32_t encode_quad(const float* values) {
  if constexpr (kCode == CodeType::kFp8) {
    return pack_e4m3_pair(values[0], values[1]) | pack_e4m3_pair(values[2], values[3]) << 16;
  } else if constexpr (kCode == CodeType::kMxFp4) {
    return encode_e2m1_quad(values);
  } else {
    constexpr float kLimit = code_limit(kCode);
    uint32_t codes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kCode == CodeType::kHiFloat8) {
        codes[i] = __ldg(kHiFloat8ByTopBits.codes + (float_bits(values[i]) >> HiFloat8Tables::kShift));
      } else if constexpr (kDynamic) {
        codes[i] = float_bits(fminf(fmaxf(values[i], -kLimit), kLimit) + 0x1.8p23F);  // As in round_to_int.
      } else if constexpr (kCode == CodeType::kInt8) {
        asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(codes[i]) : "f"(values[i]));
      } else {
        codes[i] = encode(kCode, values[i], -kLimit - 1);
      }
    }
    return kCode == CodeType::kInt4 ? join_bytes(codes) & 0x0F0F0F0FU : join_bytes(codes);
  }
}

/// Eight quotients.
template <CodeType kCode, bool kDynamic>
__device__ __forceinline__ CodeVector<kCode> encode_vector(const float* values) {
  const uint32_t first = encode_quad<kCode, kDynamic>(values);
  const uint32_t second = encode_quad<kCode, kDynamic>(values + 4);
  if constexpr (codes_per_byte(kCode) == 1) {
    return uint64_t{second} << 32 | first;
  } else {
    return __byte_perm(first, second, 0x6420) | __byte_perm(first, second, 0x7531) << 4;
  }
}

/// The largest magnitude, as magnitude_bits. Propagates NaN.
__device__ __forceinline__ uint32_t amax(const float (&values)[kVector]) {
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = max_nan(largest, fabsf(value));
  return magnitude_bits(largest);
}

/// Quantizes a GEMM's int8 or FP8 input. An extreme scale is brought into the divider's range by a power of two, and
/// the values with it. A NaN scale makes every GEMM result NaN, whatever the codes.
struct DynamicEncoder {
  float scale;
  float factor;
  Divider divider;

  __device__ __forceinline__ DynamicEncoder(CodeType type, uint32_t largest)
      : scale(dynamic_scale({type == CodeType::kFp8 ? CodeType::kFp8 : CodeType::kInt8}, largest)),
        factor(scale < 0x1p-60F ? 0x1p80F : (scale > 0x1p60F ? 0x1p-80F : 1)),
        divider(scale * factor) {}

  __device__ __forceinline__ uint64_t encode(CodeType type, float (&values)[kVector]) const {
#pragma unroll
    for (float& value : values) value = divider.quick(value * factor);
    if (type == CodeType::kFp8) return encode_vector<CodeType::kFp8, true>(values);
    return encode_vector<CodeType::kInt8, true>(values);
  }
};

}  // namespace narrows::cuda
