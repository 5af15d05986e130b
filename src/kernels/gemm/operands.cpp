#include "kernels/gemm/operands.h"

#include <bit>

#include "core/views.h"
#include "formats/weight_layout.h"
#include "kernels/gemm/arrange_floats.h"
#include "narrows/detail/gemm_input.h"
#include "narrows/linear.h"

namespace narrows {
namespace {

int64_t padded_tokens(const GemmParams& params) { return round_up(params.m, kRowAlignment / size_of(DType::kFloat32)); }

/// TMA and cp.async need aligned rows, and the kernels multiply by the stride in 32 bits.
bool suits_gpu_loads(const void* rows, int64_t stride, int64_t row_bytes) {
  return is_aligned(rows, kRowAlignment) && stride % kRowAlignment == 0 && stride >= row_bytes &&
         stride <= kMaxGemmSize;
}

/// The distance between dense rows.
int64_t float_row_bytes(const Tensor& x) {
  const int64_t bytes = size_of(x.dtype);
  return count_rows(x.shape) == 1 ? round_up(x.shape[-1] * bytes, kRowAlignment) : row_stride(x).value_or(0) * bytes;
}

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

int64_t count_block_scales(const GemmParams& params) {
  return ceil_div(params.k, params.b.block_columns()) * padded_tokens(params);
}

/// Views `floats` as block scales [m, blocks] with the tokens innermost, and points `params` at them.
Tensor attach_block_scales(Tensor floats, GemmParams& params) {
  floats.shape = {params.m, ceil_div(params.k, params.b.block_columns())};
  floats.strides = {1, padded_tokens(params)};
  params.a_scale = static_cast<const float*>(floats.data);
  params.a_scale_block_stride = floats.strides[1];
  return floats;
}

/// Views a matrix with the leading axes of `shape` in place of its rows.
Tensor with_leading_axes(Tensor matrix, const Shape& shape) {
  Shape strides = shape;
  strides[-1] = matrix.strides[1];
  for (int64_t axis = shape.rank() - 2, stride = matrix.strides[0]; axis >= 0;
       stride *= shape[static_cast<int>(axis--)]) {
    strides[static_cast<int>(axis)] = stride;
  }
  matrix.shape = shape;
  matrix.strides = strides;
  return matrix;
}

Tensor readable_block_scales(const DeviceCall& call, const Tensor& scale, GemmParams& params) {
  // A bulk copy may read the padding after the last token, which shares 16 aligned bytes with it.
  const bool is_in_place = (params.m == 1 || row_stride(scale) == 1) && scale.strides[-1] == padded_tokens(params) &&
                           is_aligned(scale.data, kRowAlignment);
  Tensor floats =
      attach_block_scales(is_in_place ? scale : call.scratch(DType::kFloat32, {count_block_scales(params)}), params);
  if (!is_in_place) call.copy(scale, with_leading_axes(floats, scale.shape));
  return floats;
}

/// For an `x` with dense rows.
bool overlaps_output(const Tensor& x, const GemmParams& params) {
  const int64_t reach = (count_rows(x.shape) - 1) * float_row_bytes(x);
  const int64_t out = bits_as<int64_t>(params.out) - bits_as<int64_t>(x.data);
  return out < larger<int64_t>(reach, 0) + x.shape[-1] * size_of(x.dtype) &&
         out + params.m * params.n * size_of(params.out_dtype) > smaller<int64_t>(reach, 0);
}

CodeBuffer arrange_floats(const DeviceCall& call, const Tensor& x, const QuantizedWeight& weight, GemmParams& params) {
  const WeightLayout layout = WeightLayout::of(weight);
  if (!layout.is_reordered && is_readable_in_place(call, x, params) && !overlaps_output(x, params)) {
    attach_floats(x, params);
    return {};
  }
  const Tensor rows = call.dense_rows(x);
  CodeBuffer buffer = allocate_activations(call, params);
  const ArrangeFloats body = {.from = rows.data,
                              .from_dtype = rows.dtype,
                              .from_stride = row_stride(rows).value_or(0),
                              .order = layout.restore_tables(weight.storage(), 0).public_column,
                              .padding = layout.columns.first,
                              .to = buffer.codes.data,
                              .to_dtype = params.a_dtype,
                              .to_stride = buffer.codes.strides[0],
                              .columns = params.k,
                              .run = call.on_gpu() ? 8 : params.k};
  call.for_each_index(params.m * ceil_div(params.k, body.run), body.run, body);
  return buffer;
}

}  // namespace

GemmParams describe_gemm(const QuantizedWeight& weight, int64_t tokens) {
  const WeightLayout layout = WeightLayout::of(weight);
  GemmParams params;
  params.m = tokens;
  params.n = layout.rows;
  params.k = layout.gemm_columns();
  params.b = layout.matrix(weight.storage(), 0);
  params.b_is_packed = true;
  params.a_type = activation_format(layout.scheme).type;
  params.a_is_float = !layout.activation_type();
  params.a_scale_stride = params.a_is_float ? 0 : 1;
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
  const Tensor memory = call.scratch(dtype, {rows * stride + float_count * size_of(DType::kFloat32) / size_of(dtype)});
  codes = narrow(reshape(memory, {rows, stride}), 1, 0, columns);
  floats = narrow(memory, 0, rows * stride, float_count);
  floats.dtype = DType::kFloat32;
}

CodeBuffer allocate_activations(const DeviceCall& call, GemmParams& params) {
  CodeBuffer buffer = params.a_is_float ? CodeBuffer(call, params.a_dtype, params.m, params.k)
                                        : CodeBuffer(call, values_dtype(params.a_type), params.m, params.k,
                                                     params.b.block_scaled ? count_block_scales(params) : params.m);
  params.a = static_cast<const uint8_t*>(buffer.codes.data);
  params.a_stride = buffer.codes.strides[0] * params.a_bytes();
  if (params.b.block_scaled) {
    buffer.floats = attach_block_scales(buffer.floats, params);
  } else {
    params.a_scale = static_cast<const float*>(buffer.floats.data);
  }
  return buffer;
}

CodeFormat activation_format(Scheme scheme) {
  const ActivationSpec& spec = describe(scheme).activation;
  return {spec.type.value_or(CodeType()), spec.block};
}

void attach_floats(const Tensor& x, GemmParams& params) {
  params.a = static_cast<const uint8_t*>(x.data);
  params.a_stride = float_row_bytes(x);
}

bool is_readable_in_place(const DeviceCall& call, const Tensor& x, const GemmParams& params) {
  if (x.dtype != params.a_dtype || x.shape[-1] != params.k || !has_dense_rows(x)) return false;
  return !call.on_gpu() || suits_gpu_loads(x.data, float_row_bytes(x), params.k * size_of(x.dtype));
}

bool attach_unquantized(const DeviceCall& call, const Tensor& x, GemmParams& params) {
  if (!call.on_gpu() || params.a_is_float || params.a_zero_point != nullptr) return false;
  params.a_dtype = x.dtype;
  if (!is_readable_in_place(call, x, params) || overlaps_output(x, params)) return false;
  attach_floats(x, params);
  params.quantizes_a = true;
  return true;
}

CodeBuffer prepare_activations(const DeviceCall& call, const Tensor& x, const QuantizedWeight& weight,
                               GemmParams& params, const WeightPrefetch& prefetch) {
  if (params.a_is_float) return arrange_floats(call, x, weight, params);
  const Tensor rows = activation_rows(call, x, params);
  CodeBuffer buffer = allocate_activations(call, params);
  if (params.a_zero_point != nullptr) {
    detail::quantize_static_rows(call.context(), rows, params.static_scale(), buffer.codes, buffer.floats, prefetch);
  } else {
    detail::quantize_dynamic_rows(call.context(), rows, activation_format(weight.scheme()), buffer.codes, buffer.floats,
                                  prefetch);
  }
  return buffer;
}

void check_quantized_input(const Check& check, Scheme scheme, std::string_view codes_name, const Tensor& codes,
                           std::string_view scale_name, const Tensor& scale, const Shape& shape, Device device) {
  check.that(describe(scheme).activation.type.has_value(), "the scheme must quantize its input, got ",
             scheme_name(scheme), ", whose activations stay floats");
  check.that(!describe(scheme).activation.is_static, "the scheme must quantize its input dynamically, got ",
             scheme_name(scheme));
  const CodeFormat format = activation_format(scheme);
  check.dtype(codes_name, codes, {values_dtype(format.type)});
  check.shape(codes_name, codes, shape);
  check.device(codes_name, codes, device);
  check.dtype(scale_name, scale, {DType::kFloat32});
  check.shape(scale_name, scale, scale_shape(format, shape));
  check.device(scale_name, scale, device);
}

void check_quantized_input(const Check& check, const QuantizedWeight& weight, const Tensor& codes,
                           const Tensor& scale) {
  check_quantized_input(check, weight.scheme(), "x.values", codes, "x.scale", scale, codes.shape, codes.device);
  check.that(WeightLayout::of(weight).activation_type().has_value(), "x must be a float for this ",
             scheme_name(weight.scheme()), " weight, whose scales span too wide a range for FP8 activations");
  check.that(accepts_quantized_input(weight), "x must be a float for a shard that starts inside a block of scales");
}

bool accepts_quantized_input(const QuantizedWeight& weight) {
  const WeightLayout layout = WeightLayout::of(weight);
  const ActivationSpec& spec = describe(layout.scheme).activation;
  return layout.activation_type() && !spec.is_static &&
         (spec.block.kind == Granularity::Kind::kRow || layout.columns.first == 0);
}

Tensor copy_codes(const DeviceCall& call, const Tensor& codes, int64_t end, bool zero_padded) {
  Tensor rows = CodeBuffer(call, codes.dtype, count_rows(codes.shape), end).codes;
  if (zero_padded) call.fill_zero(reshape(rows, {rows.shape[0], rows.strides[0]}));
  call.copy(codes, with_leading_axes(narrow(rows, 1, end - codes.shape[-1], codes.shape[-1]), codes.shape));
  return rows;
}

Tensor readable_codes(const DeviceCall& call, const Tensor& codes) {
  const int64_t rows = count_rows(codes.shape);
  const int64_t stride = rows == 1 ? round_up(codes.shape[-1], kRowAlignment) : row_stride(codes).value_or(0);
  if (!has_dense_rows(codes) || (call.on_gpu() && !suits_gpu_loads(codes.data, stride, codes.shape[-1])))
    return copy_codes(call, codes, codes.shape[-1], false);
  Tensor matrix = codes;
  matrix.shape = {rows, codes.shape[-1]};
  matrix.strides = {stride, 1};
  return matrix;
}

CodeBuffer attach_activations(const DeviceCall& call, const Tensor& codes, const Tensor& scale, GemmParams& params,
                              bool whole_k_blocks) {
  const bool needs_zeros = codes.shape[-1] != params.k || (whole_k_blocks && params.k % 128 != 0);
  CodeBuffer buffer;
  buffer.codes = needs_zeros ? copy_codes(call, codes, params.k, true) : readable_codes(call, codes);
  buffer.floats = params.b.block_scaled ? readable_block_scales(call, scale, params) : call.contiguous(scale);
  params.a = static_cast<const uint8_t*>(buffer.codes.data);
  params.a_stride = buffer.codes.strides[0];
  params.a_scale = static_cast<const float*>(buffer.floats.data);
  return buffer;
}

}  // namespace narrows
