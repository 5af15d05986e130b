#include "kernels/gemm/operands.h"

#include <bit>

#include "core/views.h"
#include "formats/weight_layout.h"
#include "narrows/detail/static_rows.h"
#include "narrows/detail/swiglu.h"

namespace narrows {
namespace {

int64_t padded_tokens(const GemmParams& params) { return round_up(params.m, kRowAlignment / size_of(DType::kFloat32)); }

/// `x` as [rows, k], behind as many zeros as the weight has columns of padding in front.
Tensor activation_rows(const DeviceCall& call, const Tensor& x, const GemmParams& params) {
  Tensor rows = call.dense_rows(x);
  rows.strides = {row_stride(rows).value_or(0), 1};
  rows.shape = {count_rows(x.shape), x.shape[-1]};
  if (x.shape[-1] == params.k) return rows;
  Tensor padded = call.scratch(x.dtype, {rows.shape[0], params.k});
  call.fill_zero(padded);
  call.copy(rows, narrow(padded, 1, params.k - x.shape[-1], x.shape[-1]));
  return padded;
}

CodeFormat activation_format(Scheme scheme) {
  const ActivationSpec& spec = describe(scheme).activation;
  return {spec.type.value_or(CodeType()), spec.block};
}

}  // namespace

GemmParams describe_gemm(const QuantizedWeight& weight, int64_t tokens) {
  const WeightLayout layout = WeightLayout::of(weight);
  GemmParams params;
  params.m = tokens;
  params.n = layout.rows;
  params.k = layout.columns.last;
  params.b = layout.matrix(weight.storage(), 0);
  params.b_is_packed = true;
  params.a_type = activation_format(layout.scheme).type;
  params.a_scale_stride = 1;
  if (describe(layout.scheme).activation.is_static) {
    params.a_zero_point = layout.input_quantization(weight.storage(), 0) + 1;
  }
  return params;
}

GroupedGemmParams describe_grouped_gemm(const QuantizedWeight& weight, int64_t tokens) {
  const int64_t experts = WeightLayout::of(weight).matrices();
  return {describe_gemm(weight, tokens), experts, weight.nbytes() / experts};
}

void set_plain_operands(GemmParams& params, std::optional<CodeType> type, int64_t block_columns) {
  params.b.format = find_format({"", type, type, block_columns}).value_or(WeightFormat());
  params.a_type = params.b.type = type.value_or(CodeType::kInt8);
  params.b.block_scaled = block_columns != 0;
  if (!params.b.block_scaled) return;
  params.b.scale_row_shift = params.b.scale_column_shift = std::countr_zero(static_cast<uint64_t>(block_columns));
  params.b.scale_row_stride = ceil_div(params.k, block_columns);
}

CodeBuffer::CodeBuffer(const DeviceCall& call, DType dtype, int64_t rows, int64_t columns, int64_t float_count) {
  // Rows that start on a cache line cost TMA the fewest requests.
  const int64_t stride = round_up(columns, 128);
  const Tensor memory = call.scratch(dtype, {rows * stride + float_count * size_of(DType::kFloat32)});
  codes = narrow(reshape(memory, {rows, stride}), 1, 0, columns);
  floats = narrow(memory, 0, rows * stride, float_count);
  floats.dtype = DType::kFloat32;
}

int64_t count_block_scales(const GemmParams& params) {
  return ceil_div(params.k, params.b.block_columns()) * padded_tokens(params);
}

Tensor attach_block_scales(Tensor floats, GemmParams& params) {
  floats.shape = {params.m, ceil_div(params.k, params.b.block_columns())};
  floats.strides = {1, padded_tokens(params)};
  params.a_scale = static_cast<const float*>(floats.data);
  params.a_scale_block_stride = floats.strides[1];
  return floats;
}

CodeBuffer allocate_activations(const DeviceCall& call, GemmParams& params) {
  CodeBuffer buffer(call, values_dtype(params.a_type), params.m, params.k,
                    params.b.block_scaled ? count_block_scales(params) : params.m);
  params.a = static_cast<const uint8_t*>(buffer.codes.data);
  params.a_stride = buffer.codes.strides[0];
  if (params.b.block_scaled) {
    buffer.floats = attach_block_scales(buffer.floats, params);
  } else {
    params.a_scale = static_cast<const float*>(buffer.floats.data);
  }
  return buffer;
}

CodeBuffer quantize_activations(const DeviceCall& call, const Tensor& x, Scheme scheme, GemmParams& params) {
  const Tensor rows = activation_rows(call, x, params);
  CodeBuffer buffer = allocate_activations(call, params);
  if (params.a_zero_point != nullptr) {
    detail::quantize_static_rows(call.context(), rows, params.static_scale(), buffer.codes, buffer.floats);
  } else {
    quantize(call.context(), rows, activation_format(scheme), buffer.codes, buffer.floats);
  }
  return buffer;
}

CodeBuffer quantize_gated_activations(const DeviceCall& call, const Tensor& gate_up, Scheme scheme,
                                      GemmParams& params) {
  const Tensor gates_and_ups = reshape(call.contiguous(gate_up), {2 * params.m, gate_up.shape[-1] / 2});
  const Tensor rows = reshape(activation_rows(call, gates_and_ups, params), {params.m, 2 * params.k});
  CodeBuffer buffer = allocate_activations(call, params);
  detail::quantize_swiglu(call.context(), rows, activation_format(scheme), buffer.codes, buffer.floats);
  return buffer;
}

}  // namespace narrows
