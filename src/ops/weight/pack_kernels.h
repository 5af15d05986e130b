// The loop bodies that pack one weight matrix. They run once, at load time, on either device.
#pragma once

#include <cstdint>

#include "ops/weight/inspect_kernel.h"

namespace narrows {

/// `tables` already has its rows.
struct PackJob {
  SourceMatrix from;
  int64_t rows;
  PackedMatrix to;
  RestoreTables tables;

  [[nodiscard]] NARROWS_INLINE bool folds() const { return tables.rounded != nullptr; }

  /// By which folding shifts the codes of the group of column k.
  [[nodiscard]] NARROWS_INLINE int fold_shift(int64_t n, int64_t k) const {
    return exponent_of_e8m0(from.scale_of(n, k / tables.group_size)) - tables.rows[n].exponent;
  }
};

/// Each call packs a run of one row. The storage starts out zeroed, but some codes are stored with an offset,
/// so the calls cover the padded rows and columns too.
struct PackCodes : PackJob {
  static constexpr int64_t kRun = 32;

  [[nodiscard]] NARROWS_INLINE int64_t runs_per_row() const { return to.row_bytes * codes_per_byte(to.type) / kRun; }

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t n = index / runs_per_row();
    const int64_t first = index % runs_per_row() * kRun;
    int8_t run[kRun] = {};
    for (int k = 0; n < rows && k < kRun; ++k) run[k] = from.at(n, first + k);
    if (folds() && n < rows && first < from.stored_columns) {
      const int shift = fold_shift(n, first);
      for (int8_t& code : run) code = static_cast<int8_t>(shift_e4m3(static_cast<uint8_t>(code), shift));
    }
    if (to.layout == CodeLayout::kF16Fragments) return store<1, 8>(run, n, first);
    store<4, 16>(run, n, first);
  }

  /// kAdjacent columns lie in consecutive bytes.
  template <int kAdjacent, int kNibbleDistance>
  NARROWS_INLINE void store(const int8_t (&run)[kRun], int64_t n, int64_t first) const {
    const bool four_bits = to.has_nibbles();
    const int bias = nibble_bias(to.type);
    for (int k = 0; k < kRun; k += kAdjacent) {
      if (four_bits && (k & kNibbleDistance) != 0) continue;
      uint8_t* bytes = const_cast<uint8_t*>(to.codes) + to.code_offset(n, first + k);
      for (int i = k; i < k + kAdjacent; ++i) {
        bytes[i - k] = static_cast<uint8_t>(four_bits ? (run[i] + bias) | ((run[i | kNibbleDistance] + bias) << 4)
                                                      : run[i] ^ to.flip());
      }
    }
  }
};

/// Call n fills in whichever of these row n has: its group scales and zero points, its sum, and its rounded codes.
struct PackRowScales : PackJob {
  NARROWS_INLINE void operator()(int64_t n) const {
    const int exponent = tables.rows == nullptr ? 0 : tables.rows[n].exponent;
    for (int64_t group = 0; group < tables.groups; ++group) {
      const float scale = from.scale_of(n, group);
      encode_scale(tables.group_scale_type, tables.group_scale, n * tables.groups + group, scale);
      if (to.group_size == 0) continue;
      const PackedMatrix::GroupOffsets offsets = to.group_offsets(n, group);
      encode_scale(to.group_scale_type, const_cast<uint8_t*>(to.group_byte(offsets.scale)), 0, scale, exponent);
      if (!to.has_zero_points) continue;
      *const_cast<uint8_t*>(to.group_byte(offsets.zero_point)) =
          static_cast<uint8_t>(round_to_int(from.zero_point[n * from.groups + group]) + to.code_bias());
    }
    if (folds() && tables.rows[n].rounded_count > 0) list_rounded(n);
    if (to.row_sums == nullptr) return;
    int32_t sum = 0;
    for (int64_t k = 0; k < from.stored_columns; ++k) sum += from.at(n, k);
    const_cast<int32_t*>(to.row_sums)[n] = sum;
  }

  NARROWS_INLINE void list_rounded(int64_t n) const {
    uint32_t* entry = tables.rounded + tables.rows[n].first_rounded;
    for (int64_t first = 0; first < from.stored_columns; first += tables.group_size) {
      const int shift = fold_shift(n, first);
      for (int64_t k = first; k < first + tables.group_size; ++k) {
        const auto code = static_cast<uint8_t>(from.at(n, k));
        if (!folds_exactly(code, shift)) *entry++ = static_cast<uint32_t>(k << 8) | code;
      }
    }
  }
};

}  // namespace narrows
