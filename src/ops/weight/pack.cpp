// Between WeightParts and the packed form.
#include <functional>
#include <numeric>

#include "core/views.h"
#include "formats/weight_layout.h"
#include "narrows/detail/weight_rows.h"
#include "ops/weight/common.h"
#include "ops/weight/kernels.h"

namespace narrows {
namespace {

constexpr Check kCheck("pack_weight");

void describe_codes(const WeightParts& parts, WeightLayout& layout) {
  const Tensor& values = parts.values;
  const CodeType type = describe(parts.scheme).weight.type;
  if (codes_per_byte(type) == 2) {
    kCheck.dtype("values", values, {DType::kInt8, DType::kUInt8});
  } else {
    kCheck.dtype("values", values, {values_dtype(type)});
  }
  check_weight_shape(kCheck, "values", values.shape);
  layout.experts = values.rank() == 3 ? values.shape[0] : 0;
  layout.rows = values.shape[-2];
  layout.stored_columns = values.shape[-1] * (values.dtype == DType::kUInt8 ? codes_per_byte(type) : 1);
  kCheck.that(!is_integer(type) || layout.stored_columns <= kMaxInt8K, "values may have at most ", kMaxInt8K,
              " columns, so that int32 holds their sums, got ", layout.stored_columns);

  const auto [first, last] = layout.columns = parts.columns.value_or(ColumnRange{0, layout.stored_columns});
  if (parts.columns && !parts.group_scale && !layout.scales.has_column_axis()) {
    kCheck.fail("columns is only for ",
                schemes_where([](const auto& row) { return ScaleLayout::of(row.weight).has_column_axis(); }),
                ", and for a weight with a group_scale");
  }
  kCheck.that(0 <= first && first < last && last <= layout.stored_columns, "columns must be a range within 0 to ",
              layout.stored_columns, ", got ", first, " to ", last);
}

void describe_scales(const WeightParts& parts, WeightLayout& layout) {
  const Tensor& scale = parts.scale;
  kCheck.floating("scale", scale);
  kCheck.device("scale", scale, parts.values.device);
  if (layout.scales.block_rows > 1 && layout.rows > 1 && scale.rank() >= 2 && scale.shape[-2] == layout.rows) {
    layout.scales = layout.scales.by_row();
  }
  if (!layout.scales.is_per_tensor() || scale.numel() != 1 || layout.matrices() != 1) {
    kCheck.shape("scale", scale, layout.with_experts(layout.scale_shape()));
  }
  const GroupSpec& spec = describe(parts.scheme).weight.groups;
  kCheck.that(parts.group_scale || !spec.exist() || spec.optional, scheme_name(parts.scheme), " needs a group_scale");
  if (!parts.group_scale) return;
  const Tensor& group_scale = *parts.group_scale;
  if (!spec.exist()) {
    kCheck.fail("group_scale is for ", schemes_where([](const auto& row) { return row.weight.groups.exist(); }),
                " only, got ", scheme_name(parts.scheme));
  }
  kCheck.floating("group_scale", group_scale);
  kCheck.device("group_scale", group_scale, parts.values.device);
  const int64_t groups = group_scale.rank() == 0 ? 0 : group_scale.shape[-1];
  kCheck.that(groups > 0 && layout.stored_columns % groups == 0 && spec.allow(layout.stored_columns / groups),
              "group_scale must cut K = ", layout.stored_columns, " into groups of ", list_group_sizes(spec),
              ", got shape ", group_scale.shape);
  kCheck.shape("group_scale", group_scale, layout.with_experts({layout.rows, groups}));
  layout.group_size = layout.stored_columns / groups;
  layout.group_scale_type = spec.scale_type;
}

void check_static_inputs(const WeightParts& parts, const WeightLayout& layout) {
  const bool is_static = describe(parts.scheme).activation.is_static;
  kCheck.that(!is_static || parts.input_scale, scheme_name(parts.scheme), " needs an input_scale");
  const auto check_input = [&](std::string_view name, const Tensor& tensor) {
    kCheck.that(is_static, name, " is for ", schemes_where([](const auto& row) { return row.activation.is_static; }),
                " only, got ", scheme_name(parts.scheme));
    kCheck.that(tensor.numel() == 1 || tensor.shape == layout.with_experts({}), name, " must have one element, got ",
                tensor.shape);
    kCheck.device(name, tensor, parts.values.device);
  };
  if (parts.input_scale) {
    check_input("input_scale", *parts.input_scale);
    kCheck.floating("input_scale", *parts.input_scale);
  }
  if (parts.input_zero_point) {
    check_input("input_zero_point", *parts.input_zero_point);
    const DType dtype = parts.input_zero_point->dtype;
    kCheck.that(dtype != DType::kFloat8E4M3 && dtype != DType::kFloat8E8M0, "input_zero_point cannot be ", dtype);
  }
}

void check_scale_values(const DeviceCall& call, const WeightParts& parts) {
  for (const float scale : read_floats(call, parts.scale)) {
    kCheck.that(is_finite(scale), "scale must be finite, got a NaN or an infinity");
    kCheck.that(holds_scale(describe(parts.scheme).weight.scale_type, scale),
                "scale must be exact in the scale type of ", scheme_name(parts.scheme), ", got ", scale);
  }
  if (parts.input_scale) {
    for (const float scale : read_floats(call, *parts.input_scale)) {
      kCheck.that(is_finite(scale) && scale > 0, "input_scale must be finite and positive, got ", scale);
    }
  }
  if (parts.input_zero_point) {
    for (const float point : read_floats(call, *parts.input_zero_point)) {
      kCheck.that(InspectRow::fits_int8(point), "input_zero_point must be an integer from -128 to 127, got ", point);
    }
  }
}

/// Checks the codes and group scales of all experts. The scales become int8 where they can, and a format takes those.
void inspect_groups(const DeviceCall& call, WeightLayout& layout, const UnpackedCodes& codes,
                    const float* group_scale) {
  const int64_t rows = layout.matrices() * layout.rows;
  const int64_t size = group_scale == nullptr ? layout.stored_columns : layout.group_size;
  const Tensor findings = call.scratch(DType::kUInt8, {rows});
  call.for_each_index(rows, layout.stored_columns,
                      InspectRow{codes, group_scale, layout.stored_columns / size, size, layout.group_scale_type,
                                 static_cast<uint8_t*>(findings.data)});
  std::vector<uint8_t> by_row(rows);
  call.read(findings, by_row.data());
  const int found = std::accumulate(by_row.begin(), by_row.end(), 0, std::bit_or<>());
  const int bias = nibble_bias(codes.type);
  kCheck.that((found & InspectRow::kCodeOutOfRange) == 0, "values must lie in ", -bias, " to ", 15 - bias, " for ",
              scheme_name(layout.scheme));
  kCheck.that((found & InspectRow::kBadScale) == 0, "group_scale must be finite",
              layout.group_scale_type == ScaleType::kFloat32 ? ", got a NaN or an infinity"
                                                             : ", and exact in the scheme's scale type");
  if (group_scale == nullptr || (found & InspectRow::kProductsDoNotFitInt8) != 0) return;
  WeightLayout narrowed = layout;
  narrowed.group_scale_type = ScaleType::kInt8;
  if (narrowed.format()) layout = narrowed;
}

/// The same float32 section of every expert, as one tensor of the public shape.
Tensor section(const WeightLayout& layout, const Tensor& storage, const float* first, const Shape& shape) {
  Tensor view = Tensor::contiguous(first, DType::kFloat32, layout.with_experts(shape), storage.device);
  if (layout.experts > 0) view.strides[0] = storage.numel() / layout.experts / size_of(DType::kFloat32);
  return view;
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

Tensor load_floats(const DeviceCall& call, const Tensor& from) {
  Tensor result = call.allocate(DType::kFloat32, from.shape);
  call.copy(from, result);
  return result;
}

/// Runs `body` for each expert. Its outputs hold the experts one after another.
void unpack_experts(const DeviceCall& call, const QuantizedWeight& weight, UnpackRun body) {
  const WeightLayout layout = WeightLayout::of(weight);
  const int64_t elements = layout.rows * body.width();
  for (int64_t expert = 0; expert < layout.matrices(); ++expert) {
    body.from = layout.matrix(weight.storage(), expert);
    call.for_each_index(layout.rows * ceil_div(body.width(), UnpackRun::kRun), UnpackRun::kRun, body);
    if (body.values != nullptr) body.values += elements;
    if (body.group_scale != nullptr) body.group_scale += elements / layout.group_size;
    if (body.real_values != nullptr) body.real_values += elements;
  }
  call.synchronize();
}

}  // namespace

QuantizedWeight pack_weight(const Context& context, const WeightParts& parts) {
  WeightLayout layout;
  const WeightSpec& spec = describe(parts.scheme).weight;
  layout.scheme = parts.scheme;
  layout.scales = ScaleLayout::of(spec);
  describe_codes(parts, layout);
  describe_scales(parts, layout);
  check_static_inputs(parts, layout);
  const DeviceCall call(context, parts.values.device);
  check_scale_values(call, parts);

  const Tensor values = call.dense_rows(parts.values);
  const Tensor group_scale = parts.group_scale ? call.contiguous(*parts.group_scale, DType::kFloat32) : Tensor();
  UnpackedCodes codes{static_cast<const uint8_t*>(values.data), row_stride(values).value_or(0), spec.type,
                      values.dtype == DType::kUInt8 && codes_per_byte(spec.type) == 2, layout.columns};
  const auto* group_scales = static_cast<const float*>(group_scale.data);
  if (codes_per_byte(spec.type) == 2 || parts.group_scale) inspect_groups(call, layout, codes, group_scales);
  kCheck.that(layout.format().has_value(), "no weight format serves ", scheme_name(parts.scheme));

  const Tensor storage = call.allocate(DType::kUInt8, {layout.storage_bytes(call.device().type)});
  call.fill_zero(storage);
  const int64_t groups = parts.group_scale ? group_scale.shape[-1] : 0;
  for (int64_t expert = 0; expert < layout.matrices(); ++expert) {
    codes.data = static_cast<const uint8_t*>(values.data) + expert * layout.rows * codes.stride;
    const PackCodes pack{codes, layout.rows, layout.matrix(storage, expert)};
    call.for_each_index(round_up(layout.rows, pack.to.interleaved_rows()) * pack.runs_per_row(), PackCodes::kRun, pack);
    call.for_each_index(layout.rows, layout.stored_columns,
                        PackRowScales{codes, group_scales + expert * layout.rows * groups, groups, pack.to});
  }
  store_floats(call, parts.scale, section(layout, storage, layout.matrix(storage, 0).scale, layout.scale_shape()));
  const float* input = layout.input_quantization(storage, 0);
  if (parts.input_scale) store_floats(call, *parts.input_scale, section(layout, storage, input, {}));
  if (parts.input_zero_point) store_floats(call, *parts.input_zero_point, section(layout, storage, input + 1, {}));
  // GEMMs prefetch packed weights before their pdl_wait, so a weight must be complete as soon as it exists.
  call.synchronize();
  return layout.weight(storage);
}

WeightParts unpack_weight(const Context& context, const QuantizedWeight& weight) {
  const WeightLayout layout = WeightLayout::of(weight);
  const Tensor& storage = weight.storage();
  const DeviceCall call(context, weight.device());
  WeightParts parts;
  parts.scheme = layout.scheme;
  const SchemeDescriptor& scheme = describe(layout.scheme);
  const DType dtype = codes_per_byte(scheme.weight.type) == 2 ? DType::kInt8 : values_dtype(scheme.weight.type);
  parts.values = call.allocate(dtype, layout.with_experts({layout.rows, layout.stored_columns}));
  parts.scale = load_floats(call, section(layout, storage, layout.matrix(storage, 0).scale, layout.scale_shape()));
  if (scheme.activation.is_static) {
    const float* input = layout.input_quantization(storage, 0);
    parts.input_scale = load_floats(call, section(layout, storage, input, {}));
    parts.input_zero_point = load_floats(call, section(layout, storage, input + 1, {}));
  }
  UnpackRun body{{}, {0, layout.stored_columns}, static_cast<uint8_t*>(parts.values.data), nullptr, nullptr};
  if (layout.columns != body.columns) parts.columns = layout.columns;
  if (layout.group_size != 0) {
    const int64_t groups = layout.stored_columns / layout.group_size;
    parts.group_scale = call.allocate(DType::kFloat32, layout.with_experts({layout.rows, groups}));
    body.group_scale = static_cast<float*>(parts.group_scale->data);
  }
  unpack_experts(call, weight, body);
  return parts;
}

void dequantize_weight(const Context& context, const QuantizedWeight& weight, const Tensor& out) {
  constexpr Check kOutCheck("dequantize_weight");
  kOutCheck.dtype("out", out, {DType::kFloat32});
  kOutCheck.shape("out", out, weight.shape());
  kOutCheck.device("out", out, weight.device());
  kOutCheck.contiguous("out", out);
  const DeviceCall call(context, weight.device());
  unpack_experts(call, weight, {{}, WeightLayout::of(weight).columns, nullptr, nullptr, static_cast<float*>(out.data)});
}

void detail::dequantize_rows(const Context& context, const QuantizedWeight& weight, const Tensor& rows,
                             const Tensor& out) {
  constexpr Check kRowsCheck("dequantize_rows");
  const Shape shape = weight.shape();
  kRowsCheck.that(shape.rank() == 2, "weight must be one matrix [N, K], got ", shape);
  kRowsCheck.dtype("rows", rows, {DType::kInt64});
  kRowsCheck.shape("rows", rows, {rows.numel()});
  kRowsCheck.dtype("out", out, {DType::kFloat32});
  kRowsCheck.shape("out", out, {rows.numel(), shape[1]});
  kRowsCheck.contiguous("out", out);
  for (const Tensor& tensor : {weight.storage(), rows, out}) kRowsCheck.device("every tensor", tensor, {});
  const auto row = [&](int64_t i) { return static_cast<const int64_t*>(rows.data)[i * rows.strides[0]]; };
  for (int64_t i = 0; i < rows.numel(); ++i) {
    kRowsCheck.that(row(i) >= 0 && row(i) < shape[0], "rows must be 0 to ", shape[0] - 1, ", got ", row(i));
  }
  const WeightLayout layout = WeightLayout::of(weight);
  const UnpackRun source = {layout.matrix(weight.storage(), 0), layout.columns, nullptr, nullptr, nullptr};
  DeviceCall(context, {}).for_each_on_host(rows.numel(), shape[1], [&](int64_t i) {
    float* to = static_cast<float*>(out.data) + i * source.width();
    for (int64_t k = 0; k < source.width(); ++k) to[k] = source.real_value(row(i), source.columns.first + k);
  });
}

}  // namespace narrows
