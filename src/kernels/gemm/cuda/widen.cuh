// Widens one weight row's codes to bfloat16 or float16 in registers, times their group scales.
//
// A widener serves one row of one thread, in CodeLayout::kF16Fragments. It is made of a GroupShape. For each K block it
// gets `start(groups)`, and then for each quarter of 32 columns `widen(quarter, codes, pairs)`. `codes` are the
// thread's words of the K block. pairs[j] gets the thread's two columns among the eight from 8j on.
#pragma once

#include <cstdint>

#include "cuda/convert.cuh"

namespace narrows::gemm {

inline constexpr int kQuarters = 4;

/// How a row's group scales lie in a K block. Only integer codes have a choice.
struct GroupShape {
  /// Groups: 0, 1, 2 or 4 with integer codes.
  int count;
  bool has_zero_points;
  /// The row's place among eight.
  int row;
};

/// The shared memory that holds a row's scales and its zero points, from the last multiple of kGroupAlignment groups.
struct RowGroups {
  const uint8_t* scales;
  const uint8_t* zero_points;
};

/// A widener's base, with what most of them declare.
struct WidenerDefaults {
  static constexpr int kGroupAlignment = 4;
  /// Its weights come times 2 to this power, which the main loop undoes in its accumulators.
  static constexpr int kWeightExponent = 0;
};

inline constexpr uint32_t kBothHalves = 0x00010001U;

/// 2^exponent in both halves.
template <DType kType>
__device__ __forceinline__ constexpr uint32_t power_of_two_pair(int exponent) {
  return (kType == DType::kBFloat16 ? (exponent + 127) << 7 : (exponent + 15) << 10) * kBothHalves;
}

/// Bytes `first` and first + 1 of a word, one in the low byte of each half. The high bytes are those of `fill`.
__device__ __forceinline__ uint32_t spread_bytes(uint32_t word, int first, uint32_t fill = 0) {
  return __byte_perm(word, fill, first == 0 ? 0x5150 : 0x5352);
}

/// Half number `index` of some words, in both halves.
__device__ __forceinline__ uint32_t repeat_half(const uint32_t* words, int index) {
  const ushort2 halves = cuda::split_word(words[index / 2]);
  return cuda::repeat_half(index % 2 == 0 ? halves.x : halves.y);
}

/// (code - zero point) · scale, rounded once. A stored code in the fraction of a fixed power of two makes an exact
/// float, and so does its difference from the zero point there.
///
/// PRMT gives each quarter its own group's scale and zero point, so that one loop without branches serves all sizes.
template <DType kType, int kBits>
class IntegerWidener : public WidenerDefaults {
 public:
  static constexpr int kWords = kBits;

  __device__ __forceinline__ explicit IntegerWidener(const GroupShape& shape) : has_scales_(shape.count > 0) {
#pragma unroll
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      const int group = (shape.row * shape.count + quarter * shape.count / kQuarters) & 3;
      scale_selectors_[quarter / 2] |= (0x10 + 0x22 * group) << (quarter % 2 * 8);
      zero_point_selector_ |= (shape.has_zero_points ? group : 4) << (quarter * 4);
    }
  }

  __device__ __forceinline__ void start(const RowGroups& groups) {
    if (has_scales_) {
      stored_scales_ = *reinterpret_cast<const uint2*>(groups.scales);
      stored_zero_points_ = *reinterpret_cast<const uint32_t*>(groups.zero_points);
    }
    zero_points_ = cuda::permute_bytes(stored_zero_points_, 1 << (kBits - 1), zero_point_selector_);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales_[i] = cuda::permute_bytes(stored_scales_.x, stored_scales_.y, scale_selectors_[i]);
      if constexpr (kType == DType::kBFloat16) scales_[i] = cuda::float16_pair_as_bfloat16(scales_[i]);
    }
  }

  __device__ __forceinline__ void widen(int quarter, const uint32_t (&codes)[kWords], uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      pairs[j] = cuda::multiply_pairs<kType>(centered(codes, quarter, j), repeat_half(scales_, quarter));
  }

 private:
  __device__ __forceinline__ uint32_t centered(const uint32_t (&codes)[kWords], int quarter, int j) const {
    if constexpr (kBits == 8 && kType == DType::kBFloat16) {
      // bfloat16 has too few fraction bits for a byte, which goes by way of float32.
      const auto anchored = [](uint32_t word, int byte) {
        return bits_float(__byte_perm(word, 0x4B000000U, 0x7440 + byte));
      };
      const auto one = [&](int byte) {
        return float_bits(anchored(codes[2 * quarter + j / 2], byte) - anchored(zero_points_, quarter));
      };
      return __byte_perm(one(j % 2 * 2), one(j % 2 * 2 + 1), 0x7632);
    } else {
      constexpr uint32_t kAnchor = power_of_two_pair<kType>(kType == DType::kBFloat16 ? 7 : 10);
      const uint32_t pair = kBits == 4 ? cuda::and_xor(codes[quarter] >> 4 * j, 0x000F000FU, kAnchor)
                                       : spread_bytes(codes[kBits / 4 * quarter + j / 2], j % 2 * 2, kAnchor);
      const uint32_t two_zero_points = spread_bytes(zero_points_, quarter / 2 * 2, kAnchor);
      return cuda::subtract_pairs<kType>(pair, repeat_half(&two_zero_points, quarter % 2));
    }
  }

  static constexpr uint32_t kOnes = power_of_two_pair<DType::kFloat16>(0);

  bool has_scales_;
  uint2 stored_scales_ = {kOnes, kOnes};
  uint32_t stored_zero_points_ = 0;
  uint32_t scale_selectors_[2] = {};
  uint32_t zero_point_selector_ = 0;
  /// A half, and a byte, for each quarter.
  uint32_t scales_[2];
  uint32_t zero_points_;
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

/// Exact, times 2^-8.
template <DType kType>
class NvFp4Widener : public WidenerDefaults {
 public:
  static constexpr int kWords = 4;

  __device__ explicit NvFp4Widener(const GroupShape&) {}

  __device__ __forceinline__ void start(const RowGroups& groups) {
    bytes_ = *reinterpret_cast<const uint2*>(groups.scales);
  }

  __device__ __forceinline__ void widen(int quarter, const uint32_t (&codes)[kWords], uint32_t (&pairs)[4]) const {
    // The E4M3 fields move as the codes' do. Multiplying then normalizes the subnormal ones.
    uint32_t scales = spread_bytes(quarter < 2 ? bytes_.x : bytes_.y, quarter % 2 * 2);
    if constexpr (kType == DType::kBFloat16) {
      scales = cuda::multiply_bfloat16(cuda::multiply_bfloat16(scales << 4, power_of_two_pair<kType>(119)),
                                       power_of_two_pair<kType>(119));
    } else {
      scales = cuda::multiply_pairs<kType>(scales << 7, power_of_two_pair<kType>(14));
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs[j] = cuda::multiply_pairs<kType>(tiny_e2m1_pair<kType>(codes[quarter], j), repeat_half(&scales, j / 2));
    }
  }

 private:
  uint2 bytes_;
};

/// A K block's four ScaleType::kRightShift scales, each times 2^kExponent. Those below the type's normal range are 0.
template <DType kType, int kExponent>
class ShiftScales : public WidenerDefaults {
 public:
  __device__ explicit ShiftScales(const GroupShape&) {}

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
    return cuda::multiply_pairs<kType>(pair, repeat_half(scales_, quarter));
  }

 private:
  uint32_t scales_[2];
};

/// Times 2.
template <DType kType>
struct MxFp4Widener : ShiftScales<kType, kType == DType::kBFloat16 ? 127 : 15> {
  using MxFp4Widener::ShiftScales::ShiftScales;
  static constexpr int kWords = 4;

  __device__ __forceinline__ void widen(int quarter, const uint32_t (&codes)[kWords], uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = this->scaled(tiny_e2m1_pair<kType>(codes[quarter], j), quarter);
  }
};

/// Times 2^7, the most that leaves 448 finite in float16.
template <DType kType>
struct Fp8Widener : ShiftScales<kType, 7> {
  using Fp8Widener::ShiftScales::ShiftScales;
  static constexpr int kWords = 8;

  __device__ __forceinline__ void widen(int quarter, const uint32_t (&codes)[kWords], uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const ushort2 halves = cuda::split_word(codes[2 * quarter + j / 2]);
      uint32_t pair = cuda::e4m3_pair_as_float16(j % 2 == 0 ? halves.x : halves.y);
      if constexpr (kType == DType::kBFloat16) pair = cuda::float16_pair_as_bfloat16(pair);
      pairs[j] = this->scaled(pair, quarter);
    }
  }
};

template <DType kType>
using Int4Widener = IntegerWidener<kType, 4>;
template <DType kType>
using Int8Widener = IntegerWidener<kType, 8>;

}  // namespace narrows::gemm
