// Keys and query heads as operands of the tensor cores.
//
// The four lanes of a quad hold a quarter of a vector each. They load it in whichever order is quickest, since a dot
// product does not change if both of its vectors are permuted alike.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "ops/indexer/params.h"

namespace narrows::sm90 {

inline constexpr int kQuad = 4;

template <int kWords>
struct Words {
  uint32_t at[kWords];
};

__device__ __forceinline__ uint32_t load_four_bytes(const uint8_t* from) {
  return from[0] | from[1] << 8 | from[2] << 16 | uint32_t{from[3]} << 24;
}

/// Sixteen bytes of each 64, from `from` on. The assembler would move a weak load down to its first use.
template <bool kAligned, int kWords>
__device__ __forceinline__ void load_quarter(Words<kWords>& codes, const uint8_t* from,
                                             cuda::CacheHint reuse = cuda::CacheHint::kEvictNormal) {
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      asm volatile("ld.relaxed.cta.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(codes.at[i]), "=r"(codes.at[i + 1]), "=r"(codes.at[i + 2]), "=r"(codes.at[i + 3])
                   : "l"(from + 16 * i), "l"(static_cast<uint64_t>(reuse)));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWords; ++i) codes.at[i] = load_four_bytes(from + i / 4 * 64 + i % 4 * 4);
  }
}

/// One float32 or float16 scale a vector. Its bits are converted late, so that nothing waits for their load.
struct PlainScale {
  __device__ __forceinline__ static uint32_t load(const void* scales, DType dtype, int64_t index, bool) {
    return dtype == DType::kFloat32 ? static_cast<const uint32_t*>(scales)[index]
                                    : static_cast<const uint16_t*>(scales)[index];
  }

  __device__ __forceinline__ static float factor(uint32_t bits, DType dtype) {
    return dtype == DType::kFloat32 ? bits_float(bits) : decode_float16(static_cast<uint16_t>(bits));
  }

  __device__ __forceinline__ static uint32_t drops(uint32_t) { return gridDim.y - 1; }
};

/// Four E8M0 scales a vector. The largest is the vector's factor. Each group drops below it by some binades, a byte
/// of `drops`, which go into the exponents of its decoded elements.
struct GroupScales {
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

  __device__ __forceinline__ static uint32_t drops(uint32_t bits) { return largest(bits) * 0x01010101U - bits; }
};

/// What most formats share. kUnit × rectify(sum) is max(sum, 0) for the operands' real values, less their factors.
template <int kCodeWords, int kOperandWords>
struct FloatVectors {
  using Codes = Words<kCodeWords>;
  using Operand = Words<kOperandWords>;
  using Sum = float;
  static constexpr float kUnit = 1;
  static constexpr bool kHasInfinity = false;

  /// Unlike fmaxf, it keeps a NaN.
  __device__ __forceinline__ static float rectify(float sum) {
    float rectified;
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(rectified) : "f"(sum));
    return rectified;
  }
};

#define NARROWS_MMA_OF_WIDTH(suffix) \
  template <int kColumns>            \
  using Instruction =                \
      std::conditional_t<kColumns == 32, cute::SM90::GMMA::MMA_64x32x##suffix, cute::SM90::GMMA::MMA_64x64x##suffix>

struct Bfloat16Vectors : FloatVectors<8, 16> {
  static constexpr auto kMajor = cute::SM90::GMMA::Major::K;
  template <int kColumns>
  using Instruction = cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_RS<kMajor, kMajor>;
};

template <CodeType kType>
struct Vectors;

template <>
struct Vectors<CodeType::kFp8> : FloatVectors<8, 8> {
  using Scales = PlainScale;
  NARROWS_MMA_OF_WIDTH(32_F32E4M3E4M3_RS_TN < >);

  /// The tensor cores want two keys' words interleaved. If that were a plain copy, the assembler would make it right
  /// after the load, and wait there. It cannot tell that `no_drops` is zero.
  __device__ __forceinline__ static Operand decode(const Codes& codes, uint32_t no_drops, int) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 8; ++i) operand.at[i] = codes.at[i] + no_drops;
    return operand;
  }
};

template <>
struct Vectors<CodeType::kInt8> : Vectors<CodeType::kFp8> {
  using Sum = uint32_t;
  NARROWS_MMA_OF_WIDTH(32_S32S8S8_RS_TN);
  static constexpr float kUnit = 0x1p23F;

  /// A sum is below 2^22 in size. Read as a float, a positive one is a subnormal, sum × 2^-149, and a negative one is a
  /// NaN, which a saturating product turns into zero. So one instruction both converts and rectifies.
  __device__ __forceinline__ static float rectify(uint32_t sum) {
    float rectified;
    asm("mul.rn.sat.f32 %0, %1, %2;" : "=f"(rectified) : "f"(bits_float(sum)), "f"(0x1p126F));
    return rectified;
  }
};

/// Becomes E5M2, 2^13 times too large, which holds every element exactly while its group drops by 26 binades at most.
/// A group that drops further counts as zero.
template <>
struct Vectors<CodeType::kMxFp4> : FloatVectors<4, 8> {
  using Scales = GroupScales;
  NARROWS_MMA_OF_WIDTH(32_F32E5M2E5M2_RS_TN < >);
  static constexpr float kUnit = 0x1p-26F;

  /// A quarter is one group. Its eight magnitudes make a table for the byte permutation to look up, which gives zero
  /// for a negative code. A second table serves those, and holds half of each byte, so that its top bits stay clear.
  __device__ __forceinline__ static Operand decode(const Codes& codes, uint32_t drops, int quarter) {
    constexpr uint32_t kMaxDrop = 26;
    const uint32_t drop = __byte_perm(drops, 0, 0x4440 + quarter);
    const uint32_t low = drop > kMaxDrop ? 0 : 0x72706C00U - drop * 0x04040400U;
    const uint32_t high = drop > kMaxDrop ? 0 : 0x7A787674U - drop * 0x04040404U;
    const uint32_t negative_low = low / 2 + 0x40404040U;
    const uint32_t negative_high = high / 2 + 0x40404040U;
    const uint32_t two = gridDim.y + 1;  // A known factor would become a shift.
    const auto convert = [&](uint32_t nibbles, uint32_t negated) {
      return look_up(low, high, nibbles) + two * look_up(negative_low, negative_high, negated);
    };
    Operand operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t negated = codes.at[i] ^ 0x88888888U;
      operand.at[2 * i] = convert(codes.at[i], negated);
      operand.at[2 * i + 1] = convert(upper_half(codes.at[i]), upper_half(negated));
    }
    return operand;
  }

  /// A shift would queue behind the permutations, which this product does not.
  __device__ __forceinline__ static uint32_t upper_half(uint32_t word) { return __dp2a_lo(word, 0x0100U, 0U); }

  /// __byte_perm would mask the selectors once more.
  __device__ __forceinline__ static uint32_t look_up(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
  }
};

#undef NARROWS_MMA_OF_WIDTH

template <>
struct Vectors<CodeType::kMxFp8> : Bfloat16Vectors {
  using Scales = GroupScales;

  __device__ __forceinline__ static Operand decode(const Codes& codes, uint32_t drops, int quarter) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int drop = drops >> (8 * (i / 8 * 2 + quarter / 2)) & 0xFFU;
      const float factor = bits_float(larger(127 - drop, 0) << 23);
      const float2 pair = cuda::unpack_e4m3_pair(static_cast<uint16_t>(codes.at[i / 2] >> (i % 2 * 16)));
      operand.at[i] = cuda::pack_pair<DType::kBFloat16>(pair.x * factor, pair.y * factor);
    }
    return operand;
  }
};

template <>
struct Vectors<CodeType::kHiFloat8> : Bfloat16Vectors {
  using Scales = PlainScale;
  static constexpr bool kHasInfinity = true;

  __device__ __forceinline__ static Operand decode(const Codes& codes, uint32_t, int) {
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

}  // namespace narrows::sm90
