// The two tables that define the quantized GEMMs: the schemes that users name, and the weight formats that kernels are
// compiled for. All other code reads their fields, and never compares with a particular row.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "core/portable.h"
#include "narrows/detail/scheme_descriptor.h"

namespace narrows {

using detail::ActivationSpec;
using detail::GroupSpec;
using detail::ScaleType;
using detail::SchemeDescriptor;
using detail::WeightSpec;

/// The side of DeepSeek's FP8 weight blocks, and the width of the activation groups that go with them.
inline constexpr int64_t kScaleBlock = 128;

/// The longest int8 dot product that always fits an int32 accumulator.
inline constexpr int64_t kMaxInt8K = 131071;

inline constexpr std::array kSchemes = {
    SchemeDescriptor{Scheme::kW8A8Dynamic, "w8a8_dynamic", {CodeType::kInt8, Granularity::row()}, {CodeType::kInt8}},
    SchemeDescriptor{Scheme::kW8A8Static,
                     "w8a8_static",
                     {CodeType::kInt8, Granularity::row()},
                     {.type = CodeType::kInt8, .block = Granularity::tensor(), .is_static = true}},
    SchemeDescriptor{Scheme::kW4A8Dynamic,
                     "w4a8_dynamic",
                     {.type = CodeType::kInt4,
                      .block = Granularity::row(),
                      .groups = {.scale_type = ScaleType::kFloat32, .min_size = 32, .max_size = 256, .optional = true}},
                     {CodeType::kInt8}},
    SchemeDescriptor{
        Scheme::kFp8PerTensor, "fp8_per_tensor", {CodeType::kFp8, Granularity::tensor()}, {CodeType::kFp8}},
    SchemeDescriptor{Scheme::kFp8PerChannel, "fp8_per_channel", {CodeType::kFp8, Granularity::row()}, {CodeType::kFp8}},
    SchemeDescriptor{Scheme::kFp8Block,
                     "fp8_block",
                     {CodeType::kFp8, Granularity::tile(kScaleBlock, kScaleBlock)},
                     {CodeType::kFp8, Granularity::group(kScaleBlock)}},
};

constexpr const SchemeDescriptor& describe(Scheme scheme) { return kSchemes.at(static_cast<size_t>(scheme)); }

/// The scheme that differs from a per-tensor one only in having a weight scale for each row. Any other maps to itself.
Scheme with_row_scales(Scheme scheme);

/// For messages: the names of the schemes that satisfy `predicate`.
std::string schemes_where(bool (*predicate)(const SchemeDescriptor&));
/// As in "32, 64, 128 or 256".
std::string list_group_sizes(const GroupSpec& groups);

/// What a GEMM's main loop depends on. Schemes that differ only in their epilogue share a format.
enum class WeightFormat { kInt8, kInt4, kInt4FloatGroups, kFp8, kFp8Block, kF16 };

struct FormatDescriptor {
  std::string_view name;
  /// Each is unset for 16-bit floats.
  std::optional<CodeType> weight_type;
  std::optional<CodeType> activation_type;
  /// The columns that share a block scale in both operands, or 0 if the first-level scales span all of K.
  int64_t block_columns = 0;
  /// How group scales are stored. A format with int8 ones multiplies them into the codes, and also serves a weight
  /// that has none.
  ScaleType group_scale_type = ScaleType::kNone;
};

/// In the order of the enumerators of WeightFormat.
inline constexpr std::array kWeightFormats = {
    FormatDescriptor{"int8", CodeType::kInt8, CodeType::kInt8},
    FormatDescriptor{"int4", CodeType::kInt4, CodeType::kInt8, 0, ScaleType::kInt8},
    FormatDescriptor{"int4_float_groups", CodeType::kInt4, CodeType::kInt8, 0, ScaleType::kFloat32},
    FormatDescriptor{"fp8", CodeType::kFp8, CodeType::kFp8},
    FormatDescriptor{"fp8_block", CodeType::kFp8, CodeType::kFp8, kScaleBlock},
    FormatDescriptor{"f16", std::nullopt, std::nullopt},
};

constexpr const FormatDescriptor& describe(WeightFormat format) {
  return kWeightFormats.at(static_cast<size_t>(format));
}

/// The format with these fields, if there is one. The name is ignored.
constexpr std::optional<WeightFormat> find_format(const FormatDescriptor& wanted) {
  for (size_t index = 0; index < kWeightFormats.size(); ++index) {
    const FormatDescriptor& row = kWeightFormats.at(index);
    const bool same_groups = row.group_scale_type == wanted.group_scale_type ||
                             (row.group_scale_type == ScaleType::kInt8 && wanted.group_scale_type == ScaleType::kNone);
    if (row.weight_type == wanted.weight_type && row.activation_type == wanted.activation_type &&
        row.block_columns == wanted.block_columns && same_groups) {
      return static_cast<WeightFormat>(index);
    }
  }
  return std::nullopt;
}

inline constexpr size_t kWeightFormatCount = kWeightFormats.size();

/// Calls body(tag), where decltype(tag)::value is `format`.
template <size_t kIndex = 0, class Body>
inline __attribute__((always_inline)) void with_format(WeightFormat format, const Body& body) {
  if constexpr (kIndex < kWeightFormatCount) {
    constexpr auto kFormat = static_cast<WeightFormat>(kIndex);
    if (format == kFormat) return body(std::integral_constant<WeightFormat, kFormat>());
    with_format<kIndex + 1>(format, body);
  }
}

}  // namespace narrows
