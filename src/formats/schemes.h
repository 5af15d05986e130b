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

/// The most columns in a weight with group scales.
inline constexpr int64_t kMaxGroupedK = int64_t{1} << 24;

inline constexpr GroupSpec kWeightOnlyGroups = {ScaleType::kFloat32, 32, 256, true, true};
inline constexpr GroupSpec kMxGroups = {ScaleType::kE8M0, 32, 32};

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
    SchemeDescriptor{
        Scheme::kW4A16, "w4a16", {CodeType::kInt4, Granularity::row(), ScaleType::kFloat32, kWeightOnlyGroups}, {}},
    SchemeDescriptor{
        Scheme::kW8A16, "w8a16", {CodeType::kInt8, Granularity::row(), ScaleType::kFloat32, kWeightOnlyGroups}, {}},
    SchemeDescriptor{Scheme::kNvFp4,
                     "nvfp4",
                     {CodeType::kMxFp4, Granularity::row(), ScaleType::kFloat32, {ScaleType::kE4M3, 16, 16}},
                     {}},
    SchemeDescriptor{
        Scheme::kMxFp4, "mxfp4", {CodeType::kMxFp4, Granularity::row(), ScaleType::kFloat32, kMxGroups}, {}},
    SchemeDescriptor{Scheme::kMxFp4Fp8,
                     "mxfp4_fp8",
                     {CodeType::kMxFp4, Granularity::row(), ScaleType::kFloat32, kMxGroups},
                     {CodeType::kFp8}},
    SchemeDescriptor{Scheme::kFp8Block32,
                     "fp8_block32",
                     {.type = CodeType::kFp8,
                      .block = Granularity::row(),
                      .groups = {.scale_type = ScaleType::kE8M0, .min_size = 32, .max_size = 32, .block_rows = 32}},
                     {CodeType::kFp8}},
};

constexpr const SchemeDescriptor& describe(Scheme scheme) { return kSchemes.at(static_cast<size_t>(scheme)); }

/// The scheme that differs from a per-tensor one only in having a weight scale for each row. Any other maps to itself.
Scheme with_row_scales(Scheme scheme);

/// For messages: the names of the schemes that satisfy `predicate`.
std::string schemes_where(bool (*predicate)(const SchemeDescriptor&));
/// As in "32, 64, 128 or 256".
std::string list_group_sizes(const GroupSpec& groups);

/// What a GEMM's main loop depends on. Schemes that differ only in their epilogue share a format.
enum class WeightFormat {
  kInt8,
  kInt4,
  kInt4FloatGroups,
  kFp8,
  kFp8Block,
  kF16,
  kInt4F16,
  kInt8F16,
  kFp8F16,
  kNvFp4,
  kMxFp4,
  kMxFp4Fp8
};

struct FormatDescriptor {
  std::string_view name;
  /// Each is unset for 16-bit floats.
  std::optional<CodeType> weight_type;
  std::optional<CodeType> activation_type;
  /// The columns that share a block scale in both operands, or 0 if the first-level scales span all of K.
  int64_t block_columns = 0;
  /// How group scales are stored. A format with int8 or float16 ones also serves a weight that has none.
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
    FormatDescriptor{"int4_f16", CodeType::kInt4, std::nullopt, 0, ScaleType::kFloat16},
    FormatDescriptor{"int8_f16", CodeType::kInt8, std::nullopt, 0, ScaleType::kFloat16},
    FormatDescriptor{"fp8_f16", CodeType::kFp8, std::nullopt, 0, ScaleType::kRightShift},
    FormatDescriptor{"nvfp4", CodeType::kMxFp4, std::nullopt, 0, ScaleType::kE4M3},
    FormatDescriptor{"mxfp4", CodeType::kMxFp4, std::nullopt, 0, ScaleType::kRightShift},
    FormatDescriptor{"mxfp4_fp8", CodeType::kMxFp4, CodeType::kFp8, 0, ScaleType::kRightShift},
};

constexpr const FormatDescriptor& describe(WeightFormat format) {
  return kWeightFormats.at(static_cast<size_t>(format));
}

/// The format with these fields, if there is one. The name is ignored.
constexpr std::optional<WeightFormat> find_format(const FormatDescriptor& wanted) {
  for (size_t index = 0; index < kWeightFormats.size(); ++index) {
    const FormatDescriptor& row = kWeightFormats.at(index);
    const bool are_optional = row.group_scale_type == ScaleType::kInt8 || row.group_scale_type == ScaleType::kFloat16;
    const bool same_groups = row.group_scale_type == wanted.group_scale_type ||
                             (are_optional && wanted.group_scale_type == ScaleType::kNone);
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
