// A thread's A fragments for a 16-bit MMA, from low-bit weights in one stage of shared memory.
#pragma once

#include <utility>

#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/format_traits.h"
#include "kernels/gemm/cuda/widen_int4.cuh"

namespace narrows::gemm {

/// Which of a stage's weight rows a thread has.
struct RowPlace {
  int first_row;  // Of the warp.
  int lane;
  /// As group_bytes_in_k_block.
  int group_bytes;
  /// A thread's rows are 8 apart. With SwiGLU they are 64: a warp takes eight gate rows from the stage's first half,
  /// and their up rows from the second.
  bool gated = false;
};

/// The groups of each row in a K block, or 0 without group scales.
__device__ __forceinline__ int count_groups(const PackedMatrix& b) {
  const int group_size = static_cast<int>(b.group_size);
  return group_size == 0 ? 0 : kBlockK >> min(__ffs(group_size) - 1, 7);
}

/// For a warp with kFragments fragments of 16 rows, all in one half of a packed tile.
template <class Widener, int kScaleBytes, int kFragments = 1>
class WeightFragments {
 public:
  __device__ __forceinline__ WeightFragments(const PackedMatrix& b, const RowPlace& place)
      : WeightFragments(place, {Widener::kGroupAlignment == 1 ? 1 : count_groups(b), b.has_zero_points, place.lane / 4},
                        std::make_integer_sequence<int, kRows>()) {}

  __device__ __forceinline__ void read(const uint8_t* weights, const uint8_t* scales) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto* own = reinterpret_cast<const uint4*>(weights + row * next_codes_ + first_codes_);
      uint32_t* codes = codes_[row];
#pragma unroll
      for (int i = 0; i < Widener::kWords / 4; ++i) {
        const uint4 words = own[i * cuda::kWarpSize];
        codes[4 * i] = words.x, codes[4 * i + 1] = words.y, codes[4 * i + 2] = words.z, codes[4 * i + 3] = words.w;
      }
      wideners_[row].start({scales + row * next_scales_ + scales_, scales + row * next_zero_points_ + zero_points_});
    }
  }

  /// Writes the operands of that quarter's two MMAs.
  template <class Operand>
  __device__ __forceinline__ void widen(int quarter, Operand* operands, int fragment = 0) const {
    uint32_t pairs[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      wideners_[2 * fragment + row].widen(quarter, codes_[2 * fragment + row], pairs[row]);
    operands[0] = {{pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}};
    operands[1] = {{pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}};
  }

  /// For the accumulators at the end of a K loop.
  template <int kCount>
  static __device__ __forceinline__ void finish(float (&acc)[kCount]) {
    if constexpr (Widener::kWeightExponent != 0) {
#pragma unroll
      for (float& each : acc) each *= power_of_two(-Widener::kWeightExponent);
    }
  }

 private:
  static constexpr int kRows = 2 * kFragments;
  static constexpr int kHalfRows = kFragmentTile / 2;
  static constexpr int kRowBytes = 16 * Widener::kWords;

  template <int... kRow>
  __device__ __forceinline__ WeightFragments(const RowPlace& place, const GroupShape& shape,
                                             std::integer_sequence<int, kRow...>)
      : wideners_{(static_cast<void>(kRow), Widener(shape))...} {
    first_codes_ = place.first_row * kRowBytes + place.lane * sizeof(uint4);
    next_codes_ = (place.gated ? kHalfRows : 8) * kRowBytes;
    const int half_bytes = place.group_bytes / 2;
    const int half = place.first_row / kHalfRows * half_bytes;
    const int group = (place.first_row % kHalfRows + shape.row) * shape.count;
    scales_ = half + (group & -Widener::kGroupAlignment) * kScaleBytes;
    next_scales_ = place.gated ? half_bytes : 8 * shape.count * kScaleBytes;
    zero_points_ = half + kHalfRows * shape.count * kScaleBytes + (group & -Widener::kGroupAlignment);
    next_zero_points_ = place.gated ? half_bytes : 8 * shape.count;
    // Without zero points, the row's scales are read in their place, and ignored.
    if (!shape.has_zero_points) zero_points_ = scales_, next_zero_points_ = next_scales_;
  }

  /// Byte offsets of the first row, and from each row to the next.
  int first_codes_;
  int scales_;
  int zero_points_;
  int next_codes_;
  int next_scales_;
  int next_zero_points_;
  Widener wideners_[kRows];
  uint32_t codes_[kRows][Widener::kWords];
};

}  // namespace narrows::gemm
