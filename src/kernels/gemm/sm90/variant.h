// The compiled variants of the Hopper kernel.
#pragma once

#include <array>

#include "kernels/gemm/params.h"

namespace narrows::sm90 {

/// The tensor cores take 128 lines of one operand, the left, 64 for each of two warpgroups. Only the number of lines
/// of the other, the right, is free.
inline constexpr int kLeftLines = 128;
inline constexpr int kWarpgroupLines = kLeftLines / 2;
inline constexpr int kConsumerWarps = 8;
inline constexpr std::array<int, 10> kWidths = {16, 32, 64, 80, 96, 128, 160, 176, 192, 256};
/// A kernel for experts takes groups of up to kLightGroup tokens, or else as wide as its kind allows. It multiplies
/// each with the first of these widths that holds it.
inline constexpr int kLightGroup = 32;
inline constexpr std::array<int, 6> kGroupWidths = {kLightGroup, 64, 96, 144, 192, 256};
template <size_t kIndex>
inline constexpr int kGroupWidth = kGroupWidths[kIndex];
/// Busy experts with block scales have their tokens on the left instead, and this many rows in a tile.
inline constexpr int kBusyRows = 256;

struct Variant {
  GemmKind kind = GemmKind::kInt8;
  /// Lines of the right operand.
  int width = 16;
  /// With the weights on the left, a tile fits the number of tokens, and four-bit weights can come from registers.
  /// With the tokens there, it fits N, and a thread needs the block scales of two tokens instead of dozens.
  bool tokens_left = false;
  /// Whether tiles come from a list of groups, each with its expert.
  bool grouped = false;

  /// Whether the plan sets the tokens in a stage, and each group the width that it is multiplied with.
  [[nodiscard]] NARROWS_INLINE constexpr bool adapts() const { return grouped && !tokens_left; }

  [[nodiscard]] NARROWS_INLINE constexpr int rows() const { return tokens_left ? width : kLeftLines; }
  [[nodiscard]] NARROWS_INLINE constexpr int tokens() const { return tokens_left ? kLeftLines : width; }

  [[nodiscard]] NARROWS_INLINE constexpr bool has_four_bit_weights() const {
    return kind == GemmKind::kInt4 || kind == GemmKind::kInt4FloatGroups;
  }

  [[nodiscard]] NARROWS_INLINE constexpr bool has_zero_point() const { return kind == GemmKind::kInt8 && !grouped; }

  /// Whether a tile can hold gates and their up projections. Two kinds scale all its left lines alike as they sum.
  [[nodiscard]] NARROWS_INLINE constexpr bool can_gate() const {
    return grouped && (tokens_left || (kind != GemmKind::kFp8Block && kind != GemmKind::kInt4FloatGroups));
  }

  /// For block scales: the rows that no edge of a block can part, wherever a tile starts.
  [[nodiscard]] NARROWS_INLINE constexpr int run_rows() const { return smaller<int>(rows() & -rows(), kScaleBlock); }

  /// Only those that are the fastest for some shape.
  [[nodiscard]] NARROWS_INLINE constexpr bool is_compiled() const {
    if (kind == GemmKind::kInt4FloatGroups || kind == GemmKind::kHalves)
      return !tokens_left && (width == 16 || width == 64 || width == 128);
    if (width == 80) return tokens_left && kind != GemmKind::kInt4;
    if (kind == GemmKind::kInt4) return !tokens_left && width != 160;
    if (width == 256) return tokens_left == (kind != GemmKind::kInt8);
    if (width == 176) return tokens_left && kind != GemmKind::kFp8Block;
    return tokens_left ? width == 64 || width >= 128 : width <= 128;
  }

  /// Wider tiles would take longer to join their sums than a split saves.
  [[nodiscard]] NARROWS_INLINE constexpr bool can_split() const {
    return !grouped && width <= (tokens_left ? 80 : 128);
  }

  /// Whether the tensor cores keep one sum over all of K.
  [[nodiscard]] NARROWS_INLINE constexpr bool has_one_sum() const {
    return kind == GemmKind::kInt8 || kind == GemmKind::kInt4 || kind == GemmKind::kHalves;
  }

  /// What a consumer thread spends on sums. The other kinds hold a partial sum beside each total.
  [[nodiscard]] NARROWS_INLINE constexpr int sum_registers() const { return has_one_sum() ? width / 2 : width; }

  /// Whether staged results leave through a stage of the ring, and a warp of their own. See sender.cuh.
  [[nodiscard]] NARROWS_INLINE constexpr bool has_sender() const { return !adapts() && width >= 128; }

  /// Whether two blocks fit in an SM's registers.
  [[nodiscard]] NARROWS_INLINE constexpr bool is_light() const {
    return width <= (kind == GemmKind::kInt8 || (kind == GemmKind::kFp8 && tokens_left) ? 64 : 32);
  }

  /// For each thread at launch. What a block leaves free lets the next kernel's blocks wait beside it.
  [[nodiscard]] NARROWS_INLINE constexpr int launch_registers() const {
    if (is_light()) return 80;
    if (kind == GemmKind::kInt8 && (width == 128 || width == 80)) return 96;
    const bool folds_simply = kind == GemmKind::kFp8 || (kind == GemmKind::kFp8Block && tokens_left);
    if (width == 80 || (folds_simply && width == 128)) return 128;
    if (folds_simply && width == 160) return 144;
    return 168;
  }

  friend bool operator==(const Variant&, const Variant&) = default;
};

}  // namespace narrows::sm90
