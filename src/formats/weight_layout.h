// What a QuantizedWeight's descriptor says, and where that puts each section of its storage.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/packed_matrix.h"
#include "formats/restore_tables.h"
#include "formats/scale_layout.h"
#include "narrows/weight.h"

namespace narrows {

/// The storage has one equal part for each expert, which holds, each aligned to 256 bytes: the codes, the scales, the
/// group scales, the row sums, the input scale followed by the input zero point as float32, and the RestoreTables.
struct WeightLayout {
  Scheme scheme = {};
  bool has_zero_points = false;
  /// Whether the columns are sorted by a group index, and each group is padded to group_size.
  bool is_reordered = false;
  /// Whether the values rule out the scheme's usual form, and take one that is slower or larger.
  bool is_general = false;
  /// Leaves the descriptor no padding, whose bytes would be arbitrary.
  bool spare = false;
  int64_t experts = 0;  // 0 for a plain matrix.
  int64_t rows = 0;
  int64_t stored_columns = 0;
  /// The stored columns that make the weight, where the rest hold zeros; or 0 to K if is_reordered.
  ColumnRange columns;
  int64_t group_size = 0;
  /// The scheme's own, or its by_row() form in a weight that was cut or joined inside a block.
  ScaleLayout scales;

  static WeightLayout of(const QuantizedWeight& weight);
  /// The weight that `storage` holds in this layout.
  [[nodiscard]] QuantizedWeight weight(const Tensor& storage) const;

  [[nodiscard]] int64_t matrices() const { return experts == 0 ? 1 : experts; }
  /// `tail`, behind the expert axis if there is one.
  [[nodiscard]] Shape with_experts(const Shape& tail) const;
  /// Of one matrix's WeightParts::scale.
  [[nodiscard]] Shape scale_shape() const { return scales.shape(rows, stored_columns); }
  /// Of WeightParts::values.
  [[nodiscard]] int64_t public_columns() const { return is_reordered ? columns.last : stored_columns; }
  /// The K of a GEMM.
  [[nodiscard]] int64_t gemm_columns() const { return is_reordered ? stored_columns : columns.last; }
  [[nodiscard]] int64_t groups() const { return group_size == 0 ? 0 : stored_columns / group_size; }

  /// Whether the group scales are multiplied into the FP8 codes, so that kernels see none.
  [[nodiscard]] bool is_folded() const;
  /// Whether a power of two has moved from each row's group scales to its scale.
  [[nodiscard]] bool is_rebased() const;
  /// As kernels read them.
  [[nodiscard]] ScaleType group_scale_type() const;
  /// Unset means 16-bit floats.
  [[nodiscard]] std::optional<CodeType> activation_type() const;
  /// The entries that a folded matrix has in RestoreTables::rounded.
  [[nodiscard]] int64_t rounded_capacity() const { return ceil_div(rows * stored_columns, 512) + 64; }
  /// Unset if no kernel format has such weights.
  [[nodiscard]] std::optional<WeightFormat> format() const;
  [[nodiscard]] int64_t storage_bytes(DeviceType device) const;

  /// Views of one matrix in `storage`.
  [[nodiscard]] PackedMatrix matrix(const Tensor& storage, int64_t expert) const;
  [[nodiscard]] RestoreTables restore_tables(const Tensor& storage, int64_t expert) const;
  [[nodiscard]] const float* input_quantization(const Tensor& storage, int64_t expert) const;

  friend bool operator==(const WeightLayout&, const WeightLayout&) = default;
};

}  // namespace narrows
