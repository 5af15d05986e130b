// One policy for each code type: how a key or a query head, both vectors of 128 codes, becomes an MMA operand.
//
// Each lane of a quad holds a quarter of a vector. The lanes load it in whichever order is fastest, since a dot product
// does not change if both vectors are permuted alike.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/math.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/params.h"

namespace narrows::indexer {

using cuda::kQuadLanes;

template <int kWords>
struct Words {
  uint32_t at[kWords];
};

__device__ __forceinline__ uint32_t load_four_bytes(const uint8_t* from) {
  return from[0] | from[1] << 8 | from[2] << 16 | uint32_t{from[3]} << 24;
}

/// Loads a lane's quarter of a vector: 16 bytes of every 64, from `from` on.
template <bool kAligned, int kWords>
__device__ __forceinline__ void load_quarter(Words<kWords>& codes, const uint8_t* from,
                                             cuda::CacheHint hint = cuda::CacheHint::kEvictNormal) {
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      cuda::load_relaxed_no_allocate(codes.at + i, from + 16 * i, hint);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWords; ++i) codes.at[i] = load_four_bytes(from + i / 4 * 64 + i % 4 * 4);
  }
}

/// One float32 or float16 scale for each vector. `load` returns raw bits and `factor` converts them later, so that
/// nothing stalls on the load.
struct PerVectorScale {
  __device__ __forceinline__ static uint32_t load(const void* scales, DType dtype, int64_t index, bool) {
    return dtype == DType::kFloat32 ? static_cast<const uint32_t*>(scales)[index]
                                    : static_cast<const uint16_t*>(scales)[index];
  }

  __device__ __forceinline__ static float factor(uint32_t bits, DType dtype) {
    return dtype == DType::kFloat32 ? bits_float(bits) : decode_float16(static_cast<uint16_t>(bits));
  }

  /// Zero, in a form that ptxas cannot fold. See OperandFormat<kFp8>::convert.
  __device__ __forceinline__ static uint32_t deltas(uint32_t) { return gridDim.y - 1; }
};

/// Four E8M0 scales for each vector. The largest is factored out of the dot product. Each byte of `deltas` says by how
/// many binades a scale group lies below it, and `convert` subtracts that from the exponents of the group's elements.
struct MxScales {
  __device__ __forceinline__ static uint32_t load(const void* scales, DType, int64_t index, bool aligned) {
    const uint8_t* from = static_cast<const uint8_t*>(scales) + index;
    return aligned ? *reinterpret_cast<const uint32_t*>(from) : load_four_bytes(from);
  }

  __device__ __forceinline__ static uint32_t largest(uint32_t bits) {
    // The upper byte of a number decides a comparison, whatever the lower ones hold.
    return max(max(bits, bits << 8), max(bits << 16, bits << 24)) >> 24;
  }

  __device__ __forceinline__ static float factor(uint32_t bits, DType) {
    // As decode_e8m0, without a branch. Code 0 is a denormal, and 255 gives infinity, which times 0 is NaN.
    const float scale = bits_float(max(largest(bits) << 23, 1U << 22));
    return fmaf(scale, 0, scale);
  }

  __device__ __forceinline__ static uint32_t deltas(uint32_t bits) { return largest(bits) * 0x01010101U - bits; }
};

/// The type of an operand's elements.
enum class Element : uint8_t { kInt8, kE4M3, kE5M2, kFloat16, kBFloat16 };

/// The base of all policies. kAccumScale · relu(acc) is max(q · k, 0), without the two vectors' scale factors.
template <int kCodeWords, int kOperandWords>
struct FloatFormat {
  using Codes = Words<kCodeWords>;
  using Operand = Words<kOperandWords>;
  using Accum = float;
  static constexpr float kAccumScale = 1;
  static constexpr bool kHasInfinity = false;

  __device__ __forceinline__ static float relu(float acc) { return cuda::relu_nan(acc); }
};

template <CodeType kType>
struct OperandFormat;

template <>
struct OperandFormat<CodeType::kFp8> : FloatFormat<8, 8> {
  using Scales = PerVectorScale;
  static constexpr Element kElement = Element::kE4M3;

  /// An MMA wants the words of two keys interleaved. ptxas would do a plain copy right after the load, and stall there.
  /// Adding a `zero` that it cannot know keeps the copy here.
  __device__ __forceinline__ static Operand convert(const Codes& codes, uint32_t zero, int) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 8; ++i) operand.at[i] = codes.at[i] + zero;
    return operand;
  }
};

template <>
struct OperandFormat<CodeType::kInt8> : OperandFormat<CodeType::kFp8> {
  using Accum = uint32_t;
  static constexpr Element kElement = Element::kInt8;
  static constexpr float kAccumScale = 0x1p23F;

  /// |acc| is below 2^22. Read as a float, a positive one is the denormal acc × 2^-149, and a negative one is a NaN,
  /// which a saturating multiplication makes zero. So one instruction does both the conversion and the ReLU.
  __device__ __forceinline__ static float relu(uint32_t acc) {
    return cuda::multiply_saturate(bits_float(acc), 0x1p126F);
  }
};

/// Converted to E5M2 × 2^13, which holds every element exactly if its scale group's delta is at most 26. A group with a
/// larger delta counts as zero.
template <>
struct OperandFormat<CodeType::kMxFp4> : FloatFormat<4, 8> {
  using Scales = MxScales;
  static constexpr Element kElement = Element::kE5M2;
  static constexpr float kAccumScale = 0x1p-26F;

  /// A lane's quarter is one scale group. The group's eight E2M1 magnitudes, as E5M2, form a lookup table for PRMT. A
  /// selector with its top bit set gives the sign of the byte, here zero, so a second table serves the negative codes.
  /// That one holds each byte halved, to keep its own sign bits clear.
  __device__ __forceinline__ static Operand convert(const Codes& codes, uint32_t deltas, int quarter) {
    constexpr uint32_t kMaxDelta = 26;
    const uint32_t delta = __byte_perm(deltas, 0, 0x4440 + quarter);
    const uint32_t low = delta > kMaxDelta ? 0 : 0x72706C00U - delta * 0x04040400U;
    const uint32_t high = delta > kMaxDelta ? 0 : 0x7A787674U - delta * 0x04040404U;
    const uint32_t negative_low = low / 2 + 0x40404040U;
    const uint32_t negative_high = high / 2 + 0x40404040U;
    const uint32_t two = gridDim.y + 1;  // A constant 2 would become a shift, and not an IMAD.
    const auto look_up_four = [&](uint32_t nibbles, uint32_t negated) {
      return cuda::permute_bytes(low, high, nibbles) + two * cuda::permute_bytes(negative_low, negative_high, negated);
    };
    Operand operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t negated = codes.at[i] ^ 0x88888888U;
      operand.at[2 * i] = look_up_four(codes.at[i], negated);
      operand.at[2 * i + 1] = look_up_four(upper_half(codes.at[i]), upper_half(negated));
    }
    return operand;
  }

  /// word >> 16. A shift would compete with PRMT for the ALU pipe, which DP2A does not use.
  __device__ __forceinline__ static uint32_t upper_half(uint32_t word) { return __dp2a_lo(word, 0x0100U, 0U); }
};

/// Converted to bfloat16, with each scale group's delta applied.
template <>
struct OperandFormat<CodeType::kMxFp8> : FloatFormat<8, 16> {
  using Scales = MxScales;
  static constexpr Element kElement = Element::kBFloat16;

  __device__ __forceinline__ static Operand convert(const Codes& codes, uint32_t deltas, int quarter) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int delta = deltas >> (8 * (i / 8 * 2 + quarter / 2)) & 0xFFU;
      const float factor = bits_float(larger(127 - delta, 0) << 23);
      const float2 pair = cuda::unpack_e4m3_pair(static_cast<uint16_t>(codes.at[i / 2] >> (i % 2 * 16)));
      operand.at[i] = cuda::pack_pair<DType::kBFloat16>(pair.x * factor, pair.y * factor);
    }
    return operand;
  }
};

template <>
struct OperandFormat<CodeType::kHiFloat8> : FloatFormat<8, 16> {
  using Scales = PerVectorScale;
  static constexpr Element kElement = Element::kBFloat16;
  static constexpr bool kHasInfinity = true;

  __device__ __forceinline__ static Operand convert(const Codes& codes, uint32_t, int) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t pair = codes.at[i / 2] >> (i % 2 * 16);
      operand.at[i] = __byte_perm(float_bits(decode_hifloat8(static_cast<uint8_t>(pair))),
                                  float_bits(decode_hifloat8(static_cast<uint8_t>(pair >> 8))), 0x7632);
    }
    return operand;
  }
};

}  // namespace narrows::indexer
