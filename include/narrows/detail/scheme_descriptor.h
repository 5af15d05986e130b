// What a scheme is made of. It serves the library and the Python package, and is no public API.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "narrows/quantize.h"
#include "narrows/scheme.h"

namespace narrows::detail {

/// A kRightShift is a byte b that stands for 2^-b.
enum class ScaleType { kNone, kInt8, kFloat32, kE8M0, kE4M3, kFloat16, kRightShift };

/// A second level of scales under the first: one for each group of consecutive columns in a row.
struct GroupSpec {
  ScaleType scale_type = ScaleType::kNone;
  /// A weight has one group size, a power of two in this range.
  int64_t min_size = 0;
  int64_t max_size = 0;
  /// Whether a weight may come without groups.
  bool optional = false;
  /// Whether a weight may have an integer zero point for each group, and may assign its columns to groups freely.
  bool zero_points = false;
  /// The scales may also be given once for each block of this many rows.
  int64_t block_rows = 1;

  [[nodiscard]] constexpr bool exist() const { return scale_type != ScaleType::kNone; }
  [[nodiscard]] constexpr bool allow(int64_t size) const {
    return exist() && size >= min_size && size <= max_size && (size & (size - 1)) == 0;
  }
};

/// A weight's element is (code - zero point) · group scale · scale.
struct WeightSpec {
  CodeType type;
  /// The elements that share a first-level scale.
  Granularity block;
  /// The values that such a scale may take. In memory it is always float32.
  ScaleType scale_type = ScaleType::kFloat32;
  GroupSpec groups = {};

  /// The sides of `block`, where 0 is the whole axis.
  [[nodiscard]] constexpr int64_t block_rows() const {
    return block.kind == Granularity::Kind::kTensor ? 0 : block.rows;
  }
  [[nodiscard]] constexpr int64_t block_columns() const {
    return block.kind == Granularity::Kind::kTensor || block.kind == Granularity::Kind::kRow ? 0 : block.columns;
  }
};

struct ActivationSpec {
  /// Unset means 16-bit floats, which are not quantized.
  std::optional<CodeType> type;
  Granularity block = Granularity::row();
  /// Whether the scale and a zero point come with the weight, and are not derived from each input.
  bool is_static = false;
};

struct SchemeDescriptor {
  Scheme scheme;
  std::string_view name;
  WeightSpec weight;
  ActivationSpec activation;
};

/// In the order of the enumerators of Scheme.
std::span<const SchemeDescriptor> scheme_descriptors();

}  // namespace narrows::detail
