// A faster widener for int4 with one group in a K block, as most GPTQ and AWQ checkpoints have. Its weights have the
// bits of IntegerWidener's.
#pragma once

#include <type_traits>

#include "formats/packed_matrix.h"
#include "kernels/gemm/cuda/tile_scheduler.h"
#include "kernels/gemm/cuda/widen.cuh"

namespace narrows::gemm {

/// A byte's high nibble needs no shift, since an FMA divides it by 16. In bfloat16 the masked byte is read as it is: up
/// to 255, it stands for itself times 2^-133.
template <DType kType, bool kHasZeroPoints>
class OneGroupInt4Widener {
  static constexpr bool kIsBFloat16 = kType == DType::kBFloat16;
  /// With the fixed zero point of 8, -8 · scale is exact, so one FMA gives (code - 8) · scale.
  static constexpr bool kIsFused = kIsBFloat16 && !kHasZeroPoints;

 public:
  static constexpr int kWords = 4;
  static constexpr int kGroupAlignment = 1;
  /// Scales are at most 2^8, and those that multiply the subnormals must stay finite.
  static constexpr int kWeightExponent = kIsFused ? -14 : 0;

  __device__ explicit OneGroupInt4Widener(const GroupShape&) {}

  __device__ __forceinline__ void start(const RowGroups& groups) {
    const uint32_t scale = *reinterpret_cast<const uint16_t*>(groups.scales);
    const uint32_t zero_point = kHasZeroPoints ? *groups.zero_points : 8;
    if constexpr (kIsBFloat16) {
      const float wide =
          cuda::unpack_pair<DType::kFloat16>(scale).x * power_of_two(kIsFused ? 133 + kWeightExponent : 6);
      scale_ = cuda::pack_pair<kType>(wide, wide);
      if constexpr (kIsFused) {
        factors_[0] = scale_;
        factors_[1] = cuda::multiply_bfloat16(scale_, power_of_two_pair<kType>(-4));
        // 0x8008 is -8 · 2^-133.
        addends_[0] = addends_[1] = cuda::multiply_bfloat16(scale_, 0x8008 * kBothHalves);
      } else {
        factors_[0] = power_of_two_pair<kType>(127);
        factors_[1] = power_of_two_pair<kType>(123);
        addends_[0] = addends_[1] = cuda::multiply_bfloat16(repeat_half(&zero_point, 0), factors_[0] | kSigns);
      }
    } else {
      scale_ = repeat_half(&scale, 0);
      factors_[0] = power_of_two_pair<kType>(0);
      factors_[1] = power_of_two_pair<kType>(-4);
      addends_[0] = zero_point * kBothHalves + (kAnchor | kSigns);
      addends_[1] = zero_point * 16 * kBothHalves + (power_of_two_pair<kType>(6) | kSigns);
    }
  }

  __device__ __forceinline__ void widen(int quarter, const uint32_t (&codes)[kWords], uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t bytes = codes[quarter] >> j / 2 * 8;
      const uint32_t mask = 0x000F000FU << j % 2 * 4;
      const uint32_t pair = kIsBFloat16 ? bytes & mask : cuda::and_xor(bytes, mask, kAnchor);
      const uint32_t centered = cuda::multiply_add_pairs<kType>(pair, factors_[j % 2], addends_[j % 2]);
      pairs[j] = kIsFused ? centered : cuda::multiply_pairs<kType>(centered, scale_);
    }
  }

 private:
  static constexpr uint32_t kSigns = 0x8000 * kBothHalves;
  static constexpr uint32_t kAnchor = power_of_two_pair<DType::kFloat16>(10);

  uint32_t scale_;
  /// For a byte's low nibble and its high one.
  uint32_t factors_[2];
  uint32_t addends_[2];
};

/// Calls body(std::type_identity<W>()), where W is the fastest widener for `b` that stands in for `Widener`.
template <class Widener, class Body>
__device__ __forceinline__ void with_fastest_widener(const PackedMatrix& b, const Body& body) {
  constexpr DType kType = std::is_same_v<Widener, Int4Widener<DType::kFloat16>> ? DType::kFloat16 : DType::kBFloat16;
  if constexpr (std::is_same_v<Widener, Int4Widener<kType>>) {
    if (b.group_size >= kBlockK) {
      if (b.has_zero_points) return body(std::type_identity<OneGroupInt4Widener<kType, true>>());
      return body(std::type_identity<OneGroupInt4Widener<kType, false>>());
    }
  }
  body(std::type_identity<Widener>());
}

}  // namespace narrows::gemm
