#include "formats/weight_layout.h"

#include <bit>
#include <utility>

#include "core/check.h"
#include "narrows/detail/weight_size.h"

namespace narrows {
namespace {

/// Raise it with any change to a packed layout, so that bytes which were stored against advice are refused.
constexpr int32_t kPackingVersion = 4;

struct DescriptorFields {
  WeightLayout layout;
  int32_t version = kPackingVersion;
  DeviceType device = DeviceType::kCpu;
  std::array<int64_t, 6> spare = {};
};

/// A matrix without its pointers, and the byte offsets that will give them.
struct Sections {
  PackedMatrix matrix;
  int64_t scale = 0;
  int64_t group_scale = 0;
  int64_t row_sums = 0;
  int64_t input = 0;
  int64_t rebased_rows = 0;
  int64_t public_group_scale = 0;
  int64_t rounded = 0;
  int64_t order = 0;
  int64_t end = 0;
};

/// Of a block's side, which is a power of two or 0.
uint8_t log2_of(int64_t side) { return side == 0 ? 0 : std::countr_zero(static_cast<uint64_t>(side)); }

/// Of the copy in RestoreTables, for a weight whose kernels read no exact one.
ScaleType public_group_scale_type(const WeightLayout& layout) {
  if (layout.is_folded()) return ScaleType::kE8M0;
  return layout.is_general && layout.group_scale_type() == ScaleType::kFloat16 ? ScaleType::kFloat32 : ScaleType::kNone;
}

CodeLayout code_layout(const WeightLayout& layout, DeviceType device) {
  if (device == DeviceType::kCpu) return CodeLayout::kPanels;
  if (!layout.activation_type()) return CodeLayout::kF16Fragments;
  return codes_per_byte(describe(layout.scheme).weight.type) == 2 ? CodeLayout::kFragments : CodeLayout::kRows;
}

Sections locate(const WeightLayout& layout, DeviceType device) {
  Sections sections;
  PackedMatrix& matrix = sections.matrix;
  const SchemeDescriptor& scheme = describe(layout.scheme);
  matrix.type = scheme.weight.type;
  matrix.format = layout.format().value_or(WeightFormat());
  matrix.layout = code_layout(layout, device);
  const int64_t columns = round_up(layout.stored_columns, larger<int64_t>(matrix.interleaved_rows(), 64));
  const int64_t rows = round_up(layout.rows, matrix.interleaved_rows());
  matrix.row_bytes = columns / codes_per_byte(matrix.type);

  const Shape scale = layout.scale_shape();
  matrix.block_scaled = layout.scales.has_column_axis();
  matrix.scale_row_stride = matrix.block_scaled ? scale[1] : scale.rank();
  matrix.scale_row_shift = log2_of(layout.scales.block_rows);
  matrix.scale_column_shift = log2_of(layout.scales.block_columns);
  matrix.group_scale_type = layout.group_scale_type();
  matrix.has_zero_points = layout.has_zero_points;
  matrix.group_size = layout.is_folded() ? 0 : layout.group_size;
  matrix.groups = matrix.group_size == 0 ? 0 : ceil_div(columns, matrix.group_size);

  const auto after = [](int64_t offset, int64_t bytes) { return round_up(offset + bytes, 256); };
  sections.scale = after(0, rows * matrix.row_bytes);
  sections.group_scale = after(sections.scale, scale.product() * 4);
  sections.row_sums = after(sections.group_scale, rows * matrix.groups * matrix.group_bytes());
  sections.input = after(sections.row_sums, matrix.type == CodeType::kInt8 ? rows * 4 : 0);
  sections.rebased_rows = after(sections.input, scheme.activation.is_static ? 8 : 0);
  sections.public_group_scale =
      after(sections.rebased_rows, layout.is_rebased() ? layout.rows * int64_t{sizeof(RebasedRow)} : 0);
  sections.rounded =
      after(sections.public_group_scale, layout.rows * layout.groups() * scale_bytes(public_group_scale_type(layout)));
  sections.order = after(sections.rounded, layout.is_folded() ? layout.rounded_capacity() * 4 : 0);
  sections.end = after(sections.order, layout.is_reordered ? (layout.stored_columns + layout.columns.last) * 4 : 0);
  return sections;
}

}  // namespace

WeightLayout WeightLayout::of(const QuantizedWeight& weight) {
  return std::bit_cast<DescriptorFields>(weight.descriptor()).layout;
}

QuantizedWeight WeightLayout::weight(const Tensor& storage) const {
  return {storage,
          std::bit_cast<QuantizedWeight::Descriptor>(DescriptorFields{*this, kPackingVersion, storage.device.type})};
}

Shape WeightLayout::with_experts(const Shape& tail) const {
  Shape shape = experts == 0 ? Shape() : Shape({experts});
  for (const int64_t size : tail) shape.push_back(size);
  return shape;
}

bool WeightLayout::is_folded() const {
  return group_size != 0 && !is_general && describe(scheme).weight.type == CodeType::kFp8;
}

bool WeightLayout::is_rebased() const {
  return is_folded() || group_scale_type() == ScaleType::kFloat16 || group_scale_type() == ScaleType::kRightShift;
}

ScaleType WeightLayout::group_scale_type() const {
  if (group_size == 0 || is_folded()) return ScaleType::kNone;
  const SchemeDescriptor& row = describe(scheme);
  if (row.weight.groups.scale_type == ScaleType::kE8M0) return ScaleType::kRightShift;
  if (row.weight.groups.scale_type == ScaleType::kE4M3) return ScaleType::kE4M3;
  if (!row.activation.type) return ScaleType::kFloat16;
  return is_general ? ScaleType::kFloat32 : ScaleType::kInt8;
}

std::optional<CodeType> WeightLayout::activation_type() const {
  const SchemeDescriptor& row = describe(scheme);
  return is_general && row.weight.groups.scale_type == ScaleType::kE8M0 ? std::nullopt : row.activation.type;
}

std::optional<WeightFormat> WeightLayout::format() const {
  return find_format({"", describe(scheme).weight.type, activation_type(), scales.block_columns, group_scale_type()});
}

int64_t WeightLayout::storage_bytes(DeviceType device) const { return matrices() * locate(*this, device).end; }

double detail::bytes_per_element(Scheme scheme, int64_t group_size, bool has_zero_points, bool is_general) {
  WeightLayout layout;
  layout.scheme = scheme;
  layout.is_general = is_general;
  layout.group_size = group_size;
  const int group_bytes =
      scale_bytes(layout.group_scale_type()) + scale_bytes(public_group_scale_type(layout)) + (has_zero_points ? 1 : 0);
  const double code = 1.0 / codes_per_byte(describe(scheme).weight.type);
  return group_size == 0 ? code : code + group_bytes / static_cast<double>(group_size);
}

PackedMatrix WeightLayout::matrix(const Tensor& storage, int64_t expert) const {
  const Sections sections = locate(*this, storage.device.type);
  PackedMatrix matrix = sections.matrix;
  matrix.codes = static_cast<const uint8_t*>(storage.data) + expert * sections.end;
  matrix.scale = reinterpret_cast<const float*>(matrix.codes + sections.scale);
  if (matrix.group_size != 0) matrix.group_scale = matrix.codes + sections.group_scale;
  if (matrix.type == CodeType::kInt8) {
    matrix.row_sums = reinterpret_cast<const int32_t*>(matrix.codes + sections.row_sums);
  }
  return matrix;
}

RestoreTables WeightLayout::restore_tables(const Tensor& storage, int64_t expert) const {
  const Sections sections = locate(*this, storage.device.type);
  auto* start = static_cast<uint8_t*>(storage.data) + expert * sections.end;
  RestoreTables tables = {
      .group_size = group_size, .groups = groups(), .group_scale_type = public_group_scale_type(*this)};
  if (is_rebased()) tables.rows = reinterpret_cast<RebasedRow*>(start + sections.rebased_rows);
  if (tables.group_scale_type != ScaleType::kNone) tables.group_scale = start + sections.public_group_scale;
  if (is_folded()) tables.rounded = reinterpret_cast<uint32_t*>(start + sections.rounded);
  if (is_reordered) {
    tables.public_column = reinterpret_cast<int32_t*>(start + sections.order);
    tables.stored_column = tables.public_column + stored_columns;
  }
  return tables;
}

const float* WeightLayout::input_quantization(const Tensor& storage, int64_t expert) const {
  const Sections sections = locate(*this, storage.device.type);
  return reinterpret_cast<const float*>(static_cast<const uint8_t*>(storage.data) + expert * sections.end +
                                        sections.input);
}

QuantizedWeight::QuantizedWeight(Tensor storage, const Descriptor& descriptor)
    : storage_(std::move(storage)), descriptor_(descriptor) {
  constexpr Check kCheck("QuantizedWeight");
  const auto fields = std::bit_cast<DescriptorFields>(descriptor);
  kCheck.that(fields.version == kPackingVersion && fields.device == device().type,
              "storage was packed by another release or for another device; store and move the unpacked form instead");
  kCheck.that(storage_.dtype == DType::kUInt8 && nbytes() == fields.layout.storage_bytes(device().type),
              "storage does not belong to this descriptor");
}

Scheme QuantizedWeight::scheme() const { return WeightLayout::of(*this).scheme; }

Shape QuantizedWeight::shape() const {
  const WeightLayout layout = WeightLayout::of(*this);
  return layout.with_experts({layout.rows, layout.columns.last - layout.columns.first});
}

}  // namespace narrows
