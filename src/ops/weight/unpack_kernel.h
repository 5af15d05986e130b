// The loop body that reads a packed matrix back, on either device.
#pragma once

#include <cstdint>

#include "formats/packed_matrix.h"
#include "formats/restore_tables.h"
#include "narrows/weight.h"

namespace narrows {

/// Each call reads a run of one row, and writes to the outputs that are not null.
struct UnpackRun {
  static constexpr int64_t kRun = 32;

  PackedMatrix from;
  RestoreTables tables;
  /// Those of WeightParts::values.
  ColumnRange columns;
  uint8_t* values = nullptr;
  float* real_values = nullptr;
  float* group_scale = nullptr;
  int8_t* zero_point = nullptr;

  [[nodiscard]] NARROWS_INLINE int64_t width() const { return columns.last - columns.first; }
  [[nodiscard]] NARROWS_INLINE int64_t runs_per_row() const { return ceil_div(width(), kRun); }

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t n = index / runs_per_row();
    const int64_t run = index % runs_per_row();
    read(n, run * kRun, smaller((run + 1) * kRun, width()), n * width());
    // The row's calls share its groups, of which a group index may leave some without a column.
    for (int64_t group = run; group_scale != nullptr && group < tables.groups; group += runs_per_row()) {
      const Group own = group_of(n, group * tables.group_size);
      group_scale[n * tables.groups + group] = own.scale;
      if (zero_point != nullptr) zero_point[n * tables.groups + group] = static_cast<int8_t>(own.zero_point);
    }
  }

  /// Writes row n's columns `first` to last - 1, counted from columns.first, to the output row at element `start`.
  NARROWS_INLINE void read(int64_t n, int64_t first, int64_t last, int64_t start) const {
    Group group;
    for (int64_t column = first; column < last; ++column) {
      const int64_t k = tables.stored_column == nullptr ? columns.first + column : tables.stored_column[column];
      if (tables.group_size != 0 && (k & -tables.group_size) != group.first)
        group = group_of(n, k & -tables.group_size);
      const uint8_t code = tables.rounded == nullptr ? from.code(n, k) : unfolded_code(n, k, group.scale);
      if (values != nullptr) values[start + column] = code;
      if (real_values == nullptr) continue;
      const float scale = tables.rows == nullptr ? from.scale_at(n, from.block_of(k)) : tables.rows[n].scale;
      real_values[start + column] =
          (decode(from.type, code) - static_cast<float>(group.zero_point)) * group.scale * scale;
    }
  }

 private:
  struct Group {
    int64_t first = -1;
    float scale = 1;
    int zero_point = 0;
  };

  /// The group that starts at stored column k.
  [[nodiscard]] NARROWS_INLINE Group group_of(int64_t n, int64_t k) const {
    const int64_t group = k / tables.group_size;
    const float scale = tables.group_scale != nullptr
                            ? decode_scale(tables.group_scale_type, tables.group_scale, n * tables.groups + group)
                            : restore_scale(from.group_scale_type, from.group_byte(from.group_offsets(n, group).scale),
                                            tables.rows == nullptr ? 0 : tables.rows[n].exponent);
    return {k, scale, from.zero_point_at(n, k)};
  }

  [[nodiscard]] NARROWS_INLINE uint8_t unfolded_code(int64_t n, int64_t k, float scale) const {
    const RebasedRow& row = tables.rows[n];
    const uint32_t* list = tables.rounded + row.first_rounded;
    for (uint32_t low = 0, high = row.rounded_count; low < high;) {
      const uint32_t middle = (low + high) / 2;
      if (list[middle] >> 8 == k) return static_cast<uint8_t>(list[middle]);
      if (list[middle] >> 8 < k) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return shift_e4m3(from.code(n, k), row.exponent - exponent_of_e8m0(scale));
  }
};

}  // namespace narrows
