// How a weight's first-level scales cover it. Shapes, validation, concatenation and sharding all follow from this.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "narrows/detail/scheme_descriptor.h"

namespace narrows {

struct ScaleLayout {
  /// The sides of the block that shares a scale. 0 means the whole axis, which the scales' shape then lacks.
  int64_t block_rows = 0;
  int64_t block_columns = 0;

  static constexpr ScaleLayout of(const detail::WeightSpec& spec) { return {spec.block_rows(), spec.block_columns()}; }

  [[nodiscard]] constexpr bool is_per_tensor() const { return block_rows == 0; }
  [[nodiscard]] constexpr bool has_column_axis() const { return block_columns != 0; }
  /// The axis of the scales that follows the matrix's rows, counted from the end.
  [[nodiscard]] constexpr int row_axis() const { return has_column_axis() ? -2 : -1; }
  /// The layout of the same scales, repeated for each row.
  [[nodiscard]] constexpr ScaleLayout by_row() const { return {1, block_columns}; }

  /// Of the scales of a [rows, columns] matrix.
  [[nodiscard]] Shape shape(int64_t rows, int64_t columns) const {
    Shape result;
    if (!is_per_tensor()) result.push_back(ceil_div(rows, block_rows));
    if (has_column_axis()) result.push_back(ceil_div(columns, block_columns));
    return result;
  }

  friend bool operator==(const ScaleLayout&, const ScaleLayout&) = default;
};

}  // namespace narrows
