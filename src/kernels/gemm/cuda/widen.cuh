// Widens one weight row's codes to bfloat16 or float16 in registers, times their group scales.
//
// A widener serves one row of one thread, in CodeLayout::kF16Fragments. For each K block it gets `start(groups)`, and
// then for each quarter of 32 columns `widen(groups, quarter, codes, pairs)`. `codes` are the thread's words of the K
// block. pairs[j] gets the thread's two columns among the eight from 8j on.
#pragma once

#include <cstdint>

#include "cuda/convert.cuh"

namespace narrows::gemm {

inline constexpr int kQuarters = 4;

/// One row's group scales and zero points of one K block, in shared memory.
struct RowGroups {
  const uint8_t* scales;
  const uint8_t* zero_points;
  /// 0, 1, 2 or 4 with integer codes.
  int count;
  bool has_zero_points;
};

inline constexpr uint32_t kBothHalves = 0x00010001U;

/// 2^exponent in both halves.
template <DType kType>
__device__ __forceinline__ constexpr uint32_t power_of_two_pair(int exponent) {
  return (kType == DType::kBFloat16 ? (exponent + 127) << 7 : (exponent + 15) << 10) * kBothHalves;
}

/// (code - zero point) · scale, rounded once. A stored code in the fraction of a fixed power of two makes an exact
/// float, and so does its difference from the zero point there.
template <DType kType, int kBits>
class IntegerWidener {
 public:
  static constexpr int kWords = kBits;

  __device__ __forceinline__ void start(const RowGroups&) {}

  __device__ __forceinline__ void widen(const RowGroups& groups, int quarter, const uint32_t (&codes)[kWords],
                                        uint32_t (&pairs)[4]) {
    // A group starts.
    if (groups.count > (quarter == 0 ? 0 : quarter == 2 ? 1 : 2)) load(groups, quarter * groups.count / kQuarters);
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = cuda::multiply_pairs<kType>(centered(codes, quarter, j), scale_);
  }

 private:
  /// bfloat16 has too few fraction bits for a byte, which then goes by way of float32.
  static constexpr bool kThroughFloat32 = kBits == 8 && kType == DType::kBFloat16;
  static constexpr uint32_t kAnchor =
      kThroughFloat32 ? 0x4B000000U : power_of_two_pair<kType>(kType == DType::kBFloat16 ? 7 : 10);

  static __device__ __forceinline__ constexpr uint32_t anchored(uint32_t stored) {
    return kAnchor + stored * (kThroughFloat32 ? 1 : kBothHalves);
  }

  __device__ __forceinline__ void load(const RowGroups& groups, int group) {
    const uint16_t half = reinterpret_cast<const uint16_t*>(groups.scales)[group];
    scale_ = kType == DType::kFloat16 ? cuda::repeat_half(half)
                                      : cuda::pack_pair<kType>(decode_float16(half), decode_float16(half));
    if (groups.has_zero_points) zero_point_ = anchored(groups.zero_points[group]);
  }

  __device__ __forceinline__ uint32_t centered(const uint32_t (&codes)[kWords], int quarter, int j) const {
    if constexpr (kBits == 4) {
      return cuda::subtract_pairs<kType>(cuda::and_xor(codes[quarter] >> 4 * j, 0x000F000FU, kAnchor), zero_point_);
    } else if constexpr (kThroughFloat32) {
      const auto one = [&](int byte) {
        return float_bits(bits_float(__byte_perm(codes[2 * quarter + j / 2], kAnchor, 0x7440 + byte)) -
                          bits_float(zero_point_));
      };
      return __byte_perm(one(j % 2 * 2), one(j % 2 * 2 + 1), 0x7632);
    } else {
      return cuda::subtract_pairs<kType>(__byte_perm(codes[2 * quarter + j / 2], kAnchor, j % 2 == 0 ? 0x5150 : 0x5352),
                                         zero_point_);
    }
  }

  uint32_t scale_ = power_of_two_pair<kType>(0);
  uint32_t zero_point_ = anchored(1 << (kBits - 1));
};

/// Pair j of a word of E2M1 codes, with their fields moved into those of the 16-bit type. That gives each value times
/// 2^-126 in bfloat16 and 2^-14 in float16, with 0.5 as a subnormal.
template <DType kType>
__device__ __forceinline__ uint32_t tiny_e2m1_pair(uint32_t word, int j) {
  const int low = j % 2 * 4;
  const uint32_t nibbles = (j < 2 ? word : word >> 8) & (0x000F000FU << low);
  if constexpr (kType == DType::kBFloat16) {
    // One IMAD makes both shifted copies, which do not overlap.
    return cuda::multiply_add_u32(nibbles, 0x1040U >> low, 0) & 0x81C081C0U;
  } else {
    return (nibbles << (9 - low) | nibbles << (12 - low)) & 0x8E008E00U;
  }
}

/// Bytes `first` and first + 1 of a word, one in each half.
__device__ __forceinline__ uint32_t spread_bytes(uint32_t word, int first) {
  return __byte_perm(word, 0, first == 0 ? 0x4140 : 0x4342);
}

/// Exact, times 2^-8.
template <DType kType>
class NvFp4Widener {
 public:
  static constexpr int kWords = 4;

  __device__ __forceinline__ void start(const RowGroups& groups) {
    bytes_ = *reinterpret_cast<const uint2*>(groups.scales);
  }

  __device__ __forceinline__ void widen(const RowGroups&, int quarter, const uint32_t (&codes)[kWords],
                                        uint32_t (&pairs)[4]) const {
    // The E4M3 fields move as the codes' do. Multiplying then normalizes the subnormal ones.
    uint32_t scales = spread_bytes(quarter < 2 ? bytes_.x : bytes_.y, quarter % 2 * 2);
    if constexpr (kType == DType::kBFloat16) {
      scales = cuda::multiply_bfloat16(cuda::multiply_bfloat16(scales << 4, power_of_two_pair<kType>(119)),
                                       power_of_two_pair<kType>(119));
    } else {
      scales = cuda::multiply_pairs<kType>(scales << 7, power_of_two_pair<kType>(14));
    }
    const ushort2 halves = cuda::split_word(scales);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs[j] = cuda::multiply_pairs<kType>(tiny_e2m1_pair<kType>(codes[quarter], j),
                                             cuda::repeat_half(j < 2 ? halves.x : halves.y));
    }
  }

 private:
  uint2 bytes_;
};

/// A K block's four ScaleType::kRightShift scales, each times 2^kExponent. Those below the type's normal range are 0.
template <DType kType, int kExponent>
class ShiftScales {
 public:
  __device__ __forceinline__ void start(const RowGroups& groups) {
    constexpr int kFractionBits = kType == DType::kBFloat16 ? 7 : 10;
    constexpr uint32_t kLargest = power_of_two_pair<kType>(kExponent);
    constexpr uint32_t kField = (kLargest & 0xFFFFU) >> kFractionBits;
    const uint32_t bytes = *reinterpret_cast<const uint32_t*>(groups.scales);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t shifts = spread_bytes(bytes, 2 * i);
      if constexpr (kField < 254) shifts = __vminu2(shifts, kField * kBothHalves);
      scales_[i] = kLargest - (shifts << kFractionBits);
    }
  }

 protected:
  __device__ __forceinline__ uint32_t scaled(uint32_t pair, int quarter) const {
    const ushort2 halves = cuda::split_word(scales_[quarter / 2]);
    return cuda::multiply_pairs<kType>(pair, cuda::repeat_half(quarter % 2 == 0 ? halves.x : halves.y));
  }

 private:
  uint32_t scales_[2];
};

/// Times 2.
template <DType kType>
struct MxFp4Widener : ShiftScales<kType, kType == DType::kBFloat16 ? 127 : 15> {
  static constexpr int kWords = 4;

  __device__ __forceinline__ void widen(const RowGroups&, int quarter, const uint32_t (&codes)[kWords],
                                        uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = this->scaled(tiny_e2m1_pair<kType>(codes[quarter], j), quarter);
  }
};

/// Times 2^7, the most that leaves 448 finite in float16.
template <DType kType>
struct Fp8Widener : ShiftScales<kType, 7> {
  static constexpr int kWords = 8;

  __device__ __forceinline__ void widen(const RowGroups&, int quarter, const uint32_t (&codes)[kWords],
                                        uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const ushort2 halves = cuda::split_word(codes[2 * quarter + j / 2]);
      uint32_t pair = cuda::e4m3_pair_as_float16(j % 2 == 0 ? halves.x : halves.y);
      if constexpr (kType == DType::kBFloat16) {
        const float2 values = cuda::unpack_pair<DType::kFloat16>(pair);
        pair = cuda::pack_pair<kType>(values.x, values.y);
      }
      pairs[j] = this->scaled(pair, quarter);
    }
  }
};

template <DType kType>
using Int4Widener = IntegerWidener<kType, 4>;
template <DType kType>
using Int8Widener = IntegerWidener<kType, 8>;

}  // namespace narrows::gemm
