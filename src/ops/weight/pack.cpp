// From WeightParts to the packed form.
#include "ops/weight/pack.h"

#include <cmath>
#include <span>

#include "core/views.h"
#include "ops/weight/common.h"
#include "ops/weight/pack_kernels.h"

namespace narrows {
namespace {

constexpr Check kCheck = kPackWeight;

/// Contiguous float32, with a row for each of the weight's.
Tensor group_scales_by_row(const DeviceCall& call, const WeightParts& parts, const WeightLayout& layout) {
  const Tensor& given = *parts.group_scale;
  if (given.shape[-2] == layout.rows) return call.contiguous(given, DType::kFloat32);
  const int64_t side = describe(parts.scheme).weight.groups.block_rows;
  const Tensor repeated = call.contiguous(repeat(given, -2, side), DType::kFloat32);
  const Shape shape = layout.with_experts({given.shape[-2] * side, given.shape[-1]});
  return call.contiguous(narrow(reshape(repeated, shape), -2, 0, layout.rows));
}

/// Checks the codes and groups of all experts, and decides layout.is_general. Returns the findings of each row.
std::vector<RowFindings> inspect_rows(const DeviceCall& call, const SourceMatrix& source, WeightLayout& layout) {
  const SchemeDescriptor& scheme = describe(layout.scheme);
  const ScaleType scale_type = scheme.weight.groups.scale_type;
  std::vector<RowFindings> rows(layout.matrices() * layout.rows);
  const Tensor findings = call.scratch(DType::kUInt8, {std::ssize(rows) * int64_t{sizeof(RowFindings)}});
  call.for_each_index(std::ssize(rows), layout.stored_columns,
                      InspectRow{source, scale_type, layout.group_scale_type(),
                                 scheme.activation.type == CodeType::kFp8, static_cast<RowFindings*>(findings.data)});
  call.read(findings, rows.data());
  uint32_t flags = 0;
  for (int64_t expert = 0; expert < layout.matrices(); ++expert) {
    int64_t rounded = 0;
    for (const RowFindings& row : std::span(rows).subspan(expert * layout.rows, layout.rows)) {
      flags |= row.flags;
      rounded += row.rounded;
    }
    if (rounded > layout.rounded_capacity()) flags |= RowFindings::kNeedsGeneralForm;
  }
  const int bias = nibble_bias(source.type);
  kCheck.that((flags & RowFindings::kCodeOutOfRange) == 0, "values must lie in ", -bias, " to ", 15 - bias, " for ",
              scheme.name);
  if ((flags & RowFindings::kBadScale) != 0) {
    kCheck.that(scale_type != ScaleType::kFloat32, "group_scale must be finite, got a NaN or an infinity");
    kCheck.fail("group_scale must hold ",
                scale_type == ScaleType::kE8M0 ? "powers of two from 2^-127 to 2^127" : "E4M3 values from 0 to 448",
                " for ", scheme.name);
  }
  const int limit = codes_per_byte(source.type) == 2 ? 8 : 128;
  kCheck.that((flags & RowFindings::kBadZeroPoint) == 0, "zero_point must hold integers from ", -limit, " to ",
              limit - 1, " for ", scheme.name);
  layout.is_general = (flags & RowFindings::kNeedsGeneralForm) != 0;
  return rows;
}

/// Writes one matrix's RebasedRows, and the scales that its kernels read. `scales` has one element, or one for each
/// row.
void store_rebased_rows(const DeviceCall& call, const PackJob& job, std::span<const RowFindings> findings,
                        std::span<const float> scales) {
  std::vector<RebasedRow> rows;
  std::vector<float> moved;
  uint32_t rounded = 0;
  for (const RowFindings& found : findings) {
    const float scale = scales[rows.size() % scales.size()];
    rows.push_back(job.folds() ? RebasedRow{scale, found.folded_exponent, rounded, found.rounded}
                               : RebasedRow{scale, found.exponent});
    rounded += rows.back().rounded_count;
    moved.push_back(std::ldexp(scale, rows.back().exponent));
    kCheck.that(is_finite(moved.back()), "scale times group_scale must be finite in float32");
  }
  call.write(rows.data(), job.rows * int64_t{sizeof(RebasedRow)}, job.tables.rows);
  call.write(moved.data(), job.rows * size_of(DType::kFloat32), const_cast<float*>(job.to.scale));
}

void store_floats(const DeviceCall& call, const Tensor& from, const Tensor& to) {
  Tensor source = from;
  if (from.numel() == 1) {
    source.shape = to.shape;
    source.strides = to.shape;
    for (int axis = 0; axis < to.rank(); ++axis) source.strides[axis] = 0;
  }
  call.copy(source, to);
}

}  // namespace

QuantizedWeight pack_parts(const Context& context, const WeightParts& parts, bool is_general) {
  WeightLayout layout = describe_parts(parts);
  const DeviceCall call(context, parts.values.device);
  check_scale_values(call, parts);
  const std::vector<int32_t> order = order_columns(call, parts, layout);
  const int64_t order_bytes = std::ssize(order) * size_of(DType::kInt32);
  const Tensor device_order = order.empty() ? Tensor() : call.scratch(DType::kUInt8, {order_bytes});
  call.write(order.data(), order_bytes, device_order.data);

  const CodeType type = describe(parts.scheme).weight.type;
  const Tensor values = call.dense_rows(parts.values);
  const Tensor group_scale = parts.group_scale ? group_scales_by_row(call, parts, layout) : Tensor();
  const Tensor zero_point = parts.zero_point ? call.contiguous(*parts.zero_point, DType::kFloat32) : Tensor();
  const SourceMatrix source = {.data = static_cast<const uint8_t*>(values.data),
                               .stride = row_stride(values).value_or(0),
                               .type = type,
                               .two_per_byte = values.dtype == DType::kUInt8 && codes_per_byte(type) == 2,
                               .columns = layout.columns,
                               .order = static_cast<const int32_t*>(device_order.data),
                               .stored_columns = layout.stored_columns,
                               .group_scale = static_cast<const float*>(group_scale.data),
                               .zero_point = static_cast<const float*>(zero_point.data),
                               .groups = larger<int64_t>(layout.groups(), 1)};
  std::vector<RowFindings> findings;
  if (codes_per_byte(type) == 2 || parts.group_scale) findings = inspect_rows(call, source, layout);
  layout.is_general = layout.is_general || (is_general && parts.group_scale);
  kCheck.that(layout.format().has_value(), "no weight format serves ", scheme_name(parts.scheme));

  const Tensor storage = call.allocate(DType::kUInt8, {layout.storage_bytes(call.device().type)});
  call.fill_zero(storage);
  call.write(order.data(), order_bytes, layout.restore_tables(storage, 0).public_column);
  const std::vector<float> scales = layout.is_rebased() ? read_floats(call, parts.scale) : std::vector<float>();
  for (int64_t expert = 0; expert < layout.matrices(); ++expert) {
    const int64_t first = expert * layout.rows;
    const PackJob job = {source.from_row(first), layout.rows, layout.matrix(storage, expert),
                         layout.restore_tables(storage, expert)};
    if (layout.is_rebased()) {
      store_rebased_rows(call, job, std::span(findings).subspan(first, layout.rows),
                         scales.size() == 1 ? std::span(scales) : std::span(scales).subspan(first, layout.rows));
    }
    const PackCodes codes = {job};
    call.for_each_index(round_up(layout.rows, job.to.interleaved_rows()) * codes.runs_per_row(), PackCodes::kRun,
                        codes);
    call.for_each_index(layout.rows, layout.stored_columns, PackRowScales{job});
  }
  if (!layout.is_rebased()) {
    store_floats(call, parts.scale,
                 float_section(layout, storage, layout.matrix(storage, 0).scale, layout.scale_shape()));
  }
  const float* input = layout.input_quantization(storage, 0);
  if (parts.input_scale) store_floats(call, *parts.input_scale, float_section(layout, storage, input, {}));
  if (parts.input_zero_point)
    store_floats(call, *parts.input_zero_point, float_section(layout, storage, input + 1, {}));
  // GEMMs prefetch packed weights before their pdl_wait, so a weight must be complete as soon as it exists.
  call.synchronize();
  return layout.weight(storage);
}

QuantizedWeight pack_weight(const Context& context, const WeightParts& parts) {
  return pack_parts(context, parts, false);
}

}  // namespace narrows
