// The parameters and kernels of quantize and dequantize.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "formats/scales.h"
#include "narrows/detail/weight_prefetch.h"
#include "runtime/device_call.h"

namespace narrows {

/// A rectangle of the tensor whose elements share one scale.
struct ScaleGroup {
  int64_t row = 0;
  int64_t column = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t scale_index = 0;
};

/// Describes every granularity in one way: the tensor is a stack of matrices, each tiled by scale groups. The scales
/// form a grid of scale_rows × scale_columns.
struct ScaleGrid {
  int64_t rows = 0;  // Of all matrices together.
  int64_t columns = 0;
  int64_t matrix_rows = 1;
  int64_t group_rows = 1;  // Both sizes are at least 1. Groups at an edge are smaller.
  int64_t group_columns = 1;
  int64_t scale_rows = 0;
  int64_t scale_rows_per_matrix = 1;
  int64_t scale_columns = 0;
  int64_t scale_row_stride = 0;
  int64_t scale_column_stride = 0;

  [[nodiscard]] NARROWS_INLINE int64_t groups() const { return scale_rows * scale_columns; }

  /// The distance from the first group's scale to the second's.
  [[nodiscard]] NARROWS_INLINE int64_t scale_step() const {
    return scale_columns == 1 ? scale_row_stride : scale_column_stride;
  }

  [[nodiscard]] NARROWS_INLINE ScaleGroup group(int64_t scale_row, int64_t scale_column) const {
    const int64_t matrix = scale_rows_per_matrix == 1 ? scale_row : scale_row / scale_rows_per_matrix;
    const int64_t row = (scale_row - matrix * scale_rows_per_matrix) * group_rows;
    const int64_t column = scale_column * group_columns;
    return {matrix * matrix_rows + row, column, smaller(group_rows, matrix_rows - row),
            smaller(group_columns, columns - column),
            scale_row * scale_row_stride + scale_column * scale_column_stride};
  }

  [[nodiscard]] NARROWS_INLINE ScaleGroup group(int64_t index) const {
    const int64_t scale_row = scale_columns == 1 ? index : index / scale_columns;
    return group(scale_row, index - scale_row * scale_columns);
  }

  [[nodiscard]] NARROWS_INLINE int64_t scale_index(int64_t row, int64_t column) const {
    const int64_t scale_row = row / matrix_rows * scale_rows_per_matrix + row % matrix_rows / group_rows;
    return scale_row * scale_row_stride + column / group_columns * scale_column_stride;
  }
};

/// quantize reads `floats` and writes `codes`; dequantize does the opposite. Rows are contiguous, with any alignment.
struct QuantizeParams {
  ScaleGrid grid;
  void* floats = nullptr;
  DType float_dtype = DType::kFloat32;
  int64_t float_stride = 0;
  uint8_t* codes = nullptr;
  int64_t code_stride = 0;  // In bytes.

  /// The code type, and the dtype of `scale`. A static scale may also be bfloat16.
  ScaleRule rule;
  /// Whether quantize computes and writes `scale`. Otherwise it is an input.
  bool dynamic = false;
  void* scale = nullptr;
  /// Null, or indexed like `scale`.
  const void* zero_point = nullptr;
  DType zero_point_dtype = DType::kFloat32;
  /// Null, or a hint that only the kernel for the activations of `linear` takes.
  const detail::WeightPrefetch* prefetch = nullptr;

  /// The `lowest` argument of encode().
  [[nodiscard]] NARROWS_INLINE float lowest_code() const { return -code_limit(rule.type) - (dynamic ? 0.0F : 1.0F); }

  [[nodiscard]] NARROWS_INLINE float zero_point_at(int64_t scale_index) const {
    return zero_point == nullptr ? 0 : load_number(zero_point, zero_point_dtype, scale_index);
  }

  /// Whether each group, and its scale, directly follows the previous one in memory. Kernels may then view the groups
  /// as the rows of a matrix, or as the groups of one row.
  [[nodiscard]] NARROWS_INLINE bool groups_are_contiguous() const {
    const bool whole_rows = grid.scale_columns == 1 && grid.matrix_rows % grid.group_rows == 0;
    const bool whole_groups = grid.group_rows == 1 && grid.columns % grid.group_columns == 0 &&
                              grid.scale_row_stride == grid.scale_columns * grid.scale_column_stride;
    return float_stride == grid.columns && code_stride * codes_per_byte(rule.type) == grid.columns &&
           (whole_rows || whole_groups);
  }

  /// Whether some byte holds four-bit codes of two groups, which only the reference handles.
  [[nodiscard]] NARROWS_INLINE bool groups_share_bytes() const {
    return codes_per_byte(rule.type) == 2 && grid.scale_columns > 1 && grid.group_columns % 2 != 0;
  }
};

// The kernels. All give the same bits as the reference. They need at least one element, and !groups_share_bytes().

template <cpu::Isa kIsa>
void quantize_cpu(const Context& context, const QuantizeParams& params);
template <cpu::Isa kIsa>
void dequantize_cpu(const Context& context, const QuantizeParams& params);
void quantize_cuda(const DeviceCall& call, const QuantizeParams& params);
void dequantize_cuda(const DeviceCall& call, const QuantizeParams& params);

/// A specialized kernel for the activations of `linear`.
void quantize_activations_cuda(const DeviceCall& call, const QuantizeParams& params);
std::string_view quantize_activations_cuda_unsupported_reason(const DeviceCall& call, const QuantizeParams& params);

}  // namespace narrows
