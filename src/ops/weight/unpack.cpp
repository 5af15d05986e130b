// From the packed form to WeightParts, or to real values.
#include "core/views.h"
#include "narrows/detail/weight_rows.h"
#include "ops/weight/pack.h"
#include "ops/weight/unpack_kernel.h"

namespace narrows {
namespace {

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
    body.tables = layout.restore_tables(weight.storage(), expert);
    call.for_each_index(layout.rows * body.runs_per_row(), UnpackRun::kRun, body);
    if (body.values != nullptr) body.values += elements;
    if (body.real_values != nullptr) body.real_values += elements;
    if (body.group_scale != nullptr) body.group_scale += layout.rows * layout.groups();
    if (body.zero_point != nullptr) body.zero_point += layout.rows * layout.groups();
  }
  call.synchronize();
}

/// A view of the scales that the weight was packed with.
Tensor public_scales(const WeightLayout& layout, const Tensor& storage) {
  if (!layout.is_rebased())
    return float_section(layout, storage, layout.matrix(storage, 0).scale, layout.scale_shape());
  Tensor view = float_section(layout, storage, &layout.restore_tables(storage, 0).rows->scale, {layout.rows});
  view.strides[-1] = sizeof(RebasedRow) / sizeof(float);
  return view;
}

Tensor group_index_of(const DeviceCall& call, const WeightLayout& layout, const Tensor& storage) {
  const Shape shape = {layout.public_columns()};
  std::vector<int32_t> index(shape[0]);
  call.read(Tensor::contiguous(layout.restore_tables(storage, 0).stored_column, DType::kInt32, shape, storage.device),
            index.data());
  for (int32_t& column : index) column /= static_cast<int32_t>(layout.group_size);
  Tensor result = call.allocate(DType::kInt32, shape);
  call.write(index.data(), shape[0] * size_of(DType::kInt32), result.data);
  return result;
}

}  // namespace

WeightParts unpack_weight(const Context& context, const QuantizedWeight& weight) {
  const WeightLayout layout = WeightLayout::of(weight);
  const Tensor& storage = weight.storage();
  const DeviceCall call(context, weight.device());
  WeightParts parts;
  parts.scheme = layout.scheme;
  const SchemeDescriptor& scheme = describe(layout.scheme);
  const DType dtype = codes_per_byte(scheme.weight.type) == 2 ? DType::kInt8 : values_dtype(scheme.weight.type);
  parts.values = call.allocate(dtype, layout.with_experts({layout.rows, layout.public_columns()}));
  parts.scale = load_floats(call, public_scales(layout, storage));
  if (scheme.activation.is_static) {
    const float* input = layout.input_quantization(storage, 0);
    parts.input_scale = load_floats(call, float_section(layout, storage, input, {}));
    parts.input_zero_point = load_floats(call, float_section(layout, storage, input + 1, {}));
  }
  UnpackRun body{{}, {}, {0, layout.public_columns()}, static_cast<uint8_t*>(parts.values.data)};
  if (layout.columns != body.columns) parts.columns = layout.columns;
  const Shape by_group = layout.with_experts({layout.rows, layout.groups()});
  if (layout.group_size != 0) {
    parts.group_scale = call.allocate(DType::kFloat32, by_group);
    body.group_scale = static_cast<float*>(parts.group_scale->data);
  }
  if (layout.has_zero_points) {
    parts.zero_point = call.allocate(DType::kInt8, by_group);
    body.zero_point = static_cast<int8_t*>(parts.zero_point->data);
  }
  if (layout.is_reordered) parts.group_index = group_index_of(call, layout, storage);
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
  unpack_experts(call, weight, {{}, {}, WeightLayout::of(weight).columns, nullptr, static_cast<float*>(out.data)});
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
  const UnpackRun source = {layout.matrix(weight.storage(), 0), layout.restore_tables(weight.storage(), 0),
                            layout.columns, nullptr, static_cast<float*>(out.data)};
  DeviceCall(context, {}).for_each_on_host(rows.numel(), shape[1], [&](int64_t i) {
    source.read(row(i), 0, shape[1], i * shape[1]);
  });
}

}  // namespace narrows
