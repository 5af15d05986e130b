// One matrix of WeightParts, as the loop bodies that pack it read it.
#pragma once

#include <cstdint>

#include "formats/packed_matrix.h"
#include "narrows/weight.h"

namespace narrows {

/// All columns here are stored ones.
struct SourceMatrix {
  const uint8_t* data;
  int64_t stride;
  CodeType type;
  bool two_per_byte;
  ColumnRange columns;
  /// Null, or RestoreTables::public_column.
  const int32_t* order;
  int64_t stored_columns;
  /// Null, or contiguous [N, groups].
  const float* group_scale;
  const float* zero_point;
  int64_t groups;

  /// Zero in padding.
  [[nodiscard]] NARROWS_INLINE int8_t at(int64_t n, int64_t k) const {
    if (order != nullptr) k = k < stored_columns ? order[k] : -1;
    if (k < columns.first || k >= columns.last) return 0;
    const uint8_t* row = data + n * stride;
    if (!two_per_byte) return static_cast<int8_t>(row[k]);
    const uint8_t nibble = load_code(type, row, k);
    return static_cast<int8_t>(is_integer(type) ? decode_int4(nibble) : nibble);
  }

  /// A weight without groups counts as one group, with a scale of 1.
  [[nodiscard]] NARROWS_INLINE int64_t group_size() const { return stored_columns / groups; }
  [[nodiscard]] NARROWS_INLINE float scale_of(int64_t n, int64_t group) const {
    return group_scale == nullptr ? 1 : group_scale[n * groups + group];
  }

  /// The matrix from row n on.
  [[nodiscard]] SourceMatrix from_row(int64_t n) const {
    SourceMatrix rest = *this;
    rest.data += n * stride;
    if (group_scale != nullptr) rest.group_scale += n * groups;
    if (zero_point != nullptr) rest.zero_point += n * groups;
    return rest;
  }
};

}  // namespace narrows
