// What every kernel of quantize and dequantize receives.
#pragma once

#include <cstdint>

#include "formats/scales.h"

namespace narrows {

/// A rectangle of the tensor's rows and columns.
struct Unit {
  int64_t row = 0;
  int64_t column = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t scale_index = 0;
};

/// Every granularity as one picture: the tensor is a stack of matrices, each tiled by units that share a scale.
/// A band is one row of units.
struct UnitGrid {
  int64_t rows = 0;  // Of all matrices together.
  int64_t columns = 0;
  int64_t matrix_rows = 1;
  int64_t unit_rows = 1;  // unit_rows and unit_columns are at least 1. Units at an edge are smaller.
  int64_t unit_columns = 1;
  int64_t bands = 0;
  int64_t bands_per_matrix = 1;
  int64_t units_per_band = 0;
  int64_t scale_band_stride = 0;
  int64_t scale_unit_stride = 0;

  [[nodiscard]] NARROWS_INLINE int64_t units() const { return bands * units_per_band; }

  /// From the scale of the first unit to that of the second.
  [[nodiscard]] NARROWS_INLINE int64_t scale_step() const {
    return units_per_band == 1 ? scale_band_stride : scale_unit_stride;
  }

  [[nodiscard]] NARROWS_INLINE Unit unit(int64_t band, int64_t place) const {
    const int64_t matrix = bands_per_matrix == 1 ? band : band / bands_per_matrix;
    const int64_t row = (band - matrix * bands_per_matrix) * unit_rows;
    const int64_t column = place * unit_columns;
    return {matrix * matrix_rows + row, column, smaller(unit_rows, matrix_rows - row),
            smaller(unit_columns, columns - column), band * scale_band_stride + place * scale_unit_stride};
  }

  [[nodiscard]] NARROWS_INLINE Unit unit(int64_t index) const {
    const int64_t band = units_per_band == 1 ? index : index / units_per_band;
    return unit(band, index - band * units_per_band);
  }

  [[nodiscard]] NARROWS_INLINE int64_t scale_index(int64_t row, int64_t column) const {
    const int64_t band = row / matrix_rows * bands_per_matrix + row % matrix_rows / unit_rows;
    return band * scale_band_stride + column / unit_columns * scale_unit_stride;
  }
};

/// quantize reads `floats` and writes `codes`; dequantize does the opposite. Rows have no gaps, and any alignment.
struct QuantizeParams {
  UnitGrid grid;
  void* floats = nullptr;
  DType float_dtype = DType::kFloat32;
  int64_t float_stride = 0;
  /// Unless this is 0, quantize takes each of `floats` for a gate, whose up projection is so many elements further on.
  int64_t up_offset = 0;
  uint8_t* codes = nullptr;
  int64_t code_stride = 0;  // In bytes.

  /// The code type and the type of `scale`, which when it is given may be bfloat16 too.
  ScaleRule rule;
  /// Whether quantize derives and writes `scale`. Otherwise it is an input.
  bool dynamic = false;
  void* scale = nullptr;
  /// Null, or indexed like `scale`.
  const void* zero_point = nullptr;
  DType zero_point_dtype = DType::kFloat32;

  /// The `lowest` argument of encode().
  [[nodiscard]] NARROWS_INLINE float lowest_code() const { return -code_limit(rule.type) - (dynamic ? 0.0F : 1.0F); }

  [[nodiscard]] NARROWS_INLINE float zero_point_at(int64_t scale_index) const {
    return zero_point == nullptr ? 0 : load_number(zero_point, zero_point_dtype, scale_index);
  }

  /// Whether each unit, and its scale, directly follows the one before it in memory. Kernels may then view the units as
  /// the rows of a matrix, or as the groups of one row.
  [[nodiscard]] NARROWS_INLINE bool units_follow_on() const {
    const bool whole_rows = grid.units_per_band == 1 && grid.matrix_rows % grid.unit_rows == 0;
    const bool whole_groups = grid.unit_rows == 1 && grid.columns % grid.unit_columns == 0 &&
                              grid.scale_band_stride == grid.units_per_band * grid.scale_unit_stride;
    return float_stride == grid.columns && code_stride * codes_per_byte(rule.type) == grid.columns &&
           (whole_rows || whole_groups);
  }

  /// Whether some byte holds four-bit codes of two units, which only the reference kernels handle.
  [[nodiscard]] NARROWS_INLINE bool units_share_bytes() const {
    return codes_per_byte(rule.type) == 2 && grid.units_per_band > 1 && grid.unit_columns % 2 != 0;
  }
};

}  // namespace narrows
