// What a weight format means for a GPU's main loop, in either family. It all follows from the table of formats.
#pragma once

#include "formats/scale_types.h"
#include "kernels/gemm/cuda/tile_scheduler.h"
#include "kernels/gemm/params.h"

namespace narrows::gemm {

struct FormatTraits {
  /// Of a weight's code. 16-bit floats count as pairs of bytes, and so as 8.
  int weight_bits = 8;
  /// Of one activation. With 2, a stage's tokens are two boxes of 64 columns, and have no scale.
  int token_bytes = 1;
  /// Whether the weights lie in the order of MMA fragments, and are converted in registers.
  bool converts_weights = false;
  /// Whether the MMA's accumulator is partial, and is added to a float32 one every few K steps.
  bool needs_promotion = false;
  /// Whether each stage carries block scales for the tokens and the weights, which leaves the epilogue none to apply.
  bool block_scaled = false;
  /// Of one group scale. The groups' scales come with each stage.
  int group_scale_bytes = 0;
  /// As PackedMatrix::has_group_scales_by_row. The conversion then applies them, and the promotion does not.
  bool group_scales_by_row = false;
  /// Whether the epilogue of a dense GEMM can correct for the activations' zero point.
  bool has_zero_point = false;
  /// Whether the accumulator over all of K is int32, so that its order does not matter.
  bool is_exact = false;
  /// Whether both operands are 16-bit floats.
  bool is_unquantized = false;

  /// Whether promotion applies scales, and so is more than a remedy for FP8 tensor cores' short accumulators.
  [[nodiscard]] NARROWS_INLINE constexpr bool promotes_with_scales() const {
    return needs_promotion && (block_scaled || (group_scale_bytes > 0 && !group_scales_by_row));
  }

  friend bool operator==(const FormatTraits&, const FormatTraits&) = default;
};

constexpr FormatTraits traits_of(WeightFormat format) {
  const FormatDescriptor& row = describe(format);
  if (!row.weight_type) return {.is_unquantized = true};
  const bool has_nibbles = codes_per_byte(*row.weight_type) == 2;
  const bool has_floats = !row.activation_type;
  const bool needs_promotion = row.activation_type == CodeType::kFp8 || row.group_scale_type == ScaleType::kFloat32;
  return {.weight_bits = has_nibbles ? 4 : 8,
          .token_bytes = has_floats ? 2 : 1,
          .converts_weights = has_nibbles || has_floats,
          .needs_promotion = needs_promotion,
          .block_scaled = row.block_columns != 0,
          .group_scale_bytes = scale_bytes(row.group_scale_type),
          .group_scales_by_row = has_floats || (has_nibbles && !is_integer(*row.weight_type)),
          .has_zero_point = row.weight_type == CodeType::kInt8 && !has_floats,
          .is_exact = !has_floats && !needs_promotion};
}

/// Of the group scales and zero points of kFragmentTile rows in one K block.
inline int group_bytes_in_k_block(const PackedMatrix& b) {
  return b.group_size == 0 ? 0 : static_cast<int>(ceil_div(kBlockK, b.group_size) * kFragmentTile * b.group_bytes());
}

}  // namespace narrows::gemm
