// What a QuantizedWeight's descriptor says, and where that puts each section of its storage.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/packed_matrix.h"
#include "formats/scale_layout.h"
#include "narrows/weight.h"

namespace narrows {

/// The storage has one equal part for each expert, which holds, each aligned to 256 bytes: the codes, the scales, the
/// group scales, the row sums, and the input scale followed by the input zero point as float32.
struct WeightLayout {
  Scheme scheme = {};
  ScaleType group_scale_type = ScaleType::kNone;
  int64_t experts = 0;  // 0 for a plain matrix.
  int64_t rows = 0;
  int64_t stored_columns = 0;
  /// The stored columns that make the weight. The rest hold zeros.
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
  /// Unset if no kernel format has such weights.
  [[nodiscard]] std::optional<WeightFormat> format() const;
  [[nodiscard]] int64_t storage_bytes(DeviceType device) const;

  /// Views of one matrix in `storage`.
  [[nodiscard]] PackedMatrix matrix(const Tensor& storage, int64_t expert) const;
  [[nodiscard]] const float* input_quantization(const Tensor& storage, int64_t expert) const;

  friend bool operator==(const WeightLayout&, const WeightLayout&) = default;
};

}  // namespace narrows
