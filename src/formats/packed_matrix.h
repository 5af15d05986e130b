// Where the codes and scales of one weight matrix lie in memory. The packed layouts are private and never stored.
#pragma once

#include <cstdint>

#include "formats/codes.h"
#include "formats/scale_types.h"
#include "formats/schemes.h"

namespace narrows {

/// In all layouts but kF16Fragments, four consecutive columns that start at a multiple of 4 (a quad) lie in four
/// consecutive bytes. With four-bit codes, column k is the low nibble of its byte and column k + 16 the high one.
enum class CodeLayout {
  /// Row-major: the operand of scaled_mm, and on the GPU 8-bit weights with 8-bit activations.
  kRows,
  /// The CPU's: panels of 16 rows, in which 64 consecutive bytes hold the same quad of each row.
  kPanels,
  /// Four-bit weights with 8-bit activations on the GPU: tiles of 128 × 128 in the order of an 8-bit MMA's A fragments.
  kFragments,
  /// The same for a 16-bit MMA, and for codes of either width. The high nibble holds column k + 8.
  kF16Fragments,
};

inline constexpr int64_t kPanelRows = 16;
inline constexpr int64_t kFragmentTile = 128;

/// The bits in which a byte of kPanels or kF16Fragments differs from its code: int8 is stored plus 128, as an unsigned
/// byte.
NARROWS_INLINE constexpr uint8_t panel_flip(CodeType type) { return type == CodeType::kInt8 ? 0x80 : 0; }

/// What is added to a four-bit code to make its nibble: int4 is stored plus 8, as an unsigned number.
NARROWS_INLINE constexpr int nibble_bias(CodeType type) { return is_integer(type) ? 8 : 0; }

/// The element at row n and column k is (code - zero point) · group scale · scale. Where packing has moved a power of
/// two from a row's group scales to its scale, these are the moved ones: see RestoreTables.
struct PackedMatrix {
  CodeType type = CodeType::kInt8;
  CodeLayout layout = CodeLayout::kRows;
  /// Rows are padded to a multiple of interleaved_rows(). All padding holds the value zero, with zero scale bytes.
  const uint8_t* codes = nullptr;
  /// Bytes for each row, padding included. A packed weight's rows hold a multiple of 64 codes.
  int64_t row_bytes = 0;

  /// Row n and block j of block_columns() have the scale scale[(n >> scale_row_shift) * scale_row_stride + j], with
  /// j = 0 unless block_scaled.
  const float* scale = nullptr;
  int64_t scale_row_stride = 0;
  int scale_row_shift = 0;
  bool block_scaled = false;
  uint8_t scale_column_shift = 0;
  /// They lie among the group scales, one byte each, with the offset of the codes.
  bool has_zero_points = false;

  /// With kInt8, every code times its group scale fits int8 too, so one int32 accumulator can run over all of K.
  ScaleType group_scale_type = ScaleType::kNone;
  WeightFormat format = {};
  const void* group_scale = nullptr;
  int64_t group_size = 0;
  /// Groups in a padded row.
  int64_t groups = 0;

  /// Σ_k of each row's codes, in packed int8 weights.
  const int32_t* row_sums = nullptr;

  /// The rows whose codes, and whose group scales, are interleaved.
  [[nodiscard]] NARROWS_INLINE int64_t interleaved_rows() const {
    if (layout == CodeLayout::kRows) return 1;
    return layout == CodeLayout::kPanels ? kPanelRows : kFragmentTile;
  }

  [[nodiscard]] NARROWS_INLINE bool has_nibbles() const { return codes_per_byte(type) == 2; }
  [[nodiscard]] NARROWS_INLINE uint8_t flip() const { return layout == CodeLayout::kRows ? 0 : panel_flip(type); }
  /// From the column in a byte's low nibble to the one in its high nibble.
  [[nodiscard]] NARROWS_INLINE int nibble_distance() const { return layout == CodeLayout::kF16Fragments ? 8 : 16; }
  /// What is added to an integer code or zero point to store it.
  [[nodiscard]] NARROWS_INLINE int code_bias() const { return has_nibbles() ? nibble_bias(type) : flip(); }

  /// The byte that holds the code at row n and column k.
  [[nodiscard]] NARROWS_INLINE int64_t code_offset(int64_t n, int64_t k) const {
    if (layout == CodeLayout::kRows) return n * row_bytes + k;
    if (layout == CodeLayout::kPanels) {
      const int64_t quad = has_nibbles() ? k / 32 * 4 + k % 16 / 4 : k / 4;
      return n / kPanelRows * kPanelRows * row_bytes + quad * 64 + n % kPanelRows * 4 + k % 4;
    }
    const int64_t tile_bytes = has_nibbles() ? 8192 : 16384;
    const int64_t tile = n / kFragmentTile * kFragmentTile * row_bytes + k / kFragmentTile * tile_bytes;
    // In each eight rows, lane 4r + q reads 16 bytes of row r at a time.
    const int64_t row = tile + n % kFragmentTile / 8 * (tile_bytes / 16) + n % 8 * 64;
    // It holds quad q of every 16 columns.
    if (layout == CodeLayout::kFragments) return row + k % 16 / 4 * 16 + k % kFragmentTile / 32 * 4 + k % 4;
    // It holds the pair of columns 2q and 2q + 1 of every eight. With nibbles, a pair lies in the same bits of a word's
    // two halves.
    const int64_t own = row + k % 8 / 2 * 16;
    if (has_nibbles()) return own + k % kFragmentTile / 32 * 4 + k % 32 / 16 + k % 2 * 2;
    return own + k % kFragmentTile / 64 * 512 + k % 64 / 8 * 2 + k % 2;
  }

  /// The code at row n and column k as a byte of WeightParts::values, in which int4 is sign-extended.
  [[nodiscard]] NARROWS_INLINE uint8_t code(int64_t n, int64_t k) const {
    const uint8_t byte = codes[code_offset(n, k)] ^ flip();
    if (!has_nibbles()) return byte;
    return static_cast<uint8_t>(((k & nibble_distance()) != 0 ? byte >> 4 : byte & 15) - nibble_bias(type));
  }

  /// For block_scaled only.
  [[nodiscard]] NARROWS_INLINE int64_t block_columns() const { return int64_t{1} << scale_column_shift; }
  /// The block of column k, or 0 without block scales.
  [[nodiscard]] NARROWS_INLINE int64_t block_of(int64_t k) const { return block_scaled ? k >> scale_column_shift : 0; }

  [[nodiscard]] NARROWS_INLINE float scale_at(int64_t n, int64_t block = 0) const {
    return scale[(n >> scale_row_shift) * scale_row_stride + block];
  }

  /// As in a shard that was cut inside a block of rows.
  [[nodiscard]] NARROWS_INLINE bool has_block_scales_by_row() const { return block_scaled && scale_row_shift == 0; }

  /// Of one group's scale and zero point.
  [[nodiscard]] NARROWS_INLINE int group_bytes() const {
    return scale_bytes(group_scale_type) + (has_zero_points ? 1 : 0);
  }

  /// Whether a row's group scales within a tile are adjacent, as on the GPU all but W4A8's are.
  [[nodiscard]] NARROWS_INLINE bool has_group_scales_by_row() const {
    return layout == CodeLayout::kF16Fragments || (layout == CodeLayout::kFragments && !is_integer(type));
  }

  /// Byte offsets from `group_scale`.
  struct GroupOffsets {
    int64_t scale;
    int64_t zero_point;
  };

  /// The interleaved rows have a run of scales, and then of zero points, for each group. With
  /// has_group_scales_by_row, each half of a tile has one such pair of runs.
  [[nodiscard]] NARROWS_INLINE GroupOffsets group_offsets(int64_t n, int64_t group) const {
    const int64_t rows = interleaved_rows();
    const int64_t run_rows = has_group_scales_by_row() ? rows / 2 : rows;
    const int64_t run_groups = has_group_scales_by_row() ? ceil_div(kFragmentTile, group_size) : 1;
    const int64_t first =
        (n / rows * groups + group - group % run_groups) * rows + (n % rows - n % run_rows) * run_groups;
    const int64_t index = n % run_rows * run_groups + group % run_groups;
    const int64_t bytes = scale_bytes(group_scale_type);
    return {first * group_bytes() + index * bytes, first * group_bytes() + run_rows * run_groups * bytes + index};
  }

  [[nodiscard]] NARROWS_INLINE const uint8_t* group_byte(int64_t offset) const {
    return static_cast<const uint8_t*>(group_scale) + offset;
  }

  /// The group scale of the element at row n and column k, or 1 without groups.
  [[nodiscard]] NARROWS_INLINE float group_scale_at(int64_t n, int64_t k) const {
    return group_size == 0 ? 1 : decode_scale(group_scale_type, group_byte(group_offsets(n, k / group_size).scale), 0);
  }

  [[nodiscard]] NARROWS_INLINE int zero_point_at(int64_t n, int64_t k) const {
    return has_zero_points ? *group_byte(group_offsets(n, k / group_size).zero_point) - code_bias() : 0;
  }
};

}  // namespace narrows
