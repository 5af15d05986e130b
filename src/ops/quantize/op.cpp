#include <algorithm>

#include "core/check.h"
#include "core/views.h"
#include "formats/scale_dtype.h"
#include "narrows/detail/gemm_input.h"
#include "narrows/quantize.h"
#include "ops/quantize/reference.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

using Kind = Granularity::Kind;

Granularity checked_granularity(const Check& check, const CodeFormat& format, const Shape& x) {
  const std::string_view type = code_type_name(format.type);
  check.that(x.rank() >= 1, "x must have at least one axis");
  check.that(x[-1] % codes_per_byte(format.type) == 0, "the last axis of x must be even for ", type, ", got ", x);
  if (is_mx(format.type)) {
    check.that(!format.granularity, "granularity must be left unset for ", type, ", which always uses groups of 32");
    check.that(x[-1] % kMxBlock == 0, "the last axis of x must be a multiple of 32 for ", type, ", got ", x);
    return Granularity::group(kMxBlock);
  }
  const Granularity granularity = format.granularity.value_or(Granularity::row());
  check.that(granularity.rows > 0 && granularity.columns > 0, "granularity must be positive, got ",
             std::min(granularity.rows, granularity.columns));
  check.that(granularity.kind != Kind::kTile || x.rank() >= 2, "a tile granularity needs two axes in x, got ", x);
  return granularity;
}

Shape shape_of_scale(const Granularity& granularity, const Shape& x) {
  if (granularity.kind == Kind::kTensor) return {};
  if (granularity.kind == Kind::kRow) return replace_last(x, 1);
  const int64_t across = ceil_div(x[-1], granularity.columns);
  if (granularity.kind == Kind::kGroup) return replace_last(x, 1, {across});
  return replace_last(x, 2, {ceil_div(x[-2], granularity.rows), across});
}

/// Views `scale` with the rows of the scale grid in its leading axes, and the columns in its last.
Tensor as_scale_matrix(const Granularity& granularity, const Tensor& scale) {
  if (granularity.kind == Kind::kTensor) return reshape(scale, {1});
  return granularity.kind == Kind::kRow ? repeat(scale, -1, 1) : scale;
}

ScaleGrid make_grid(const Granularity& granularity, const Shape& x, const Tensor& scale_rows) {
  ScaleGrid grid{.rows = count_rows(x), .columns = x[-1]};
  const bool whole_rows = granularity.kind == Kind::kRow || granularity.kind == Kind::kTensor;
  grid.group_columns = std::max<int64_t>(whole_rows ? grid.columns : std::min(granularity.columns, grid.columns), 1);
  if (granularity.kind == Kind::kTensor) {
    grid.matrix_rows = grid.rows;
    grid.group_rows = std::max<int64_t>(grid.rows, 1);
  } else if (granularity.kind == Kind::kTile) {
    grid.matrix_rows = x[-2];
    grid.group_rows = std::max<int64_t>(std::min(granularity.rows, x[-2]), 1);
    grid.scale_rows_per_matrix = scale_rows.shape[-2];
  }
  grid.scale_rows = count_rows(scale_rows.shape);
  grid.scale_columns = scale_rows.shape[-1];
  grid.scale_row_stride = row_stride(scale_rows).value_or(0);
  grid.scale_column_stride = scale_rows.strides[-1];
  return grid;
}

/// The tensors of one call, which also keep any copy alive until its kernel is queued.
struct Operands {
  Tensor floats;
  Tensor codes;
  Tensor scale;
  std::optional<Tensor> zero_point;
};

/// The checks that all three functions share. Returns the granularity in force.
Granularity check_operands(const Check& check, const CodeFormat& format, const Operands& operands) {
  const Tensor& x = operands.floats;
  const Granularity granularity = checked_granularity(check, format, x.shape);
  check.dtype("values", operands.codes, {values_dtype(format.type)});
  check.shape("values", operands.codes, replace_last(x.shape, 1, {x.shape[-1] / codes_per_byte(format.type)}));
  check.device("values", operands.codes, x.device);
  const auto check_like_scale = [&](std::string_view name, const Tensor& tensor) {
    if (granularity.kind != Kind::kTensor || tensor.numel() != 1) {
      check.shape(name, tensor, shape_of_scale(granularity, x.shape));
    }
    check.device(name, tensor, x.device);
  };
  check_like_scale("scale", operands.scale);
  if (operands.zero_point) {
    check.that(format.type == CodeType::kInt8, "zero_point is for int8 only, got ", code_type_name(format.type));
    check.dtype("zero_point", *operands.zero_point,
                {DType::kUInt8, DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64, DType::kFloat16,
                 DType::kBFloat16, DType::kFloat32});
    check_like_scale("zero_point", *operands.zero_point);
  }
  return granularity;
}

void check_writable_rows(const Check& check, std::string_view name, const Tensor& tensor) {
  check.that(has_dense_rows(tensor), name, " must have evenly spaced rows with no gaps in them, got strides ",
             tensor.strides);
}

/// Replaces the inputs whose strides the kernels cannot follow by copies.
QuantizeParams make_params(const DeviceCall& call, const Granularity& granularity, CodeType type, Operands& operands) {
  operands.floats = call.dense_rows(operands.floats);
  operands.codes = call.dense_rows(operands.codes);
  operands.scale = as_scale_matrix(granularity, operands.scale);
  if (operands.zero_point || !row_stride(operands.scale)) operands.scale = call.contiguous(operands.scale);
  QuantizeParams params;
  params.grid = make_grid(granularity, operands.floats.shape, operands.scale);
  params.floats = operands.floats.data;
  params.float_dtype = operands.floats.dtype;
  params.float_stride = row_stride(operands.floats).value_or(0);
  params.codes = static_cast<uint8_t*>(operands.codes.data);
  params.code_stride = row_stride(operands.codes).value_or(0);
  params.rule = {type, kernel_dtype(operands.scale)};
  params.scale = operands.scale.data;
  if (operands.zero_point) {
    operands.zero_point = call.contiguous(*operands.zero_point);
    params.zero_point = operands.zero_point->data;
    params.zero_point_dtype = operands.zero_point->dtype;
  }
  return params;
}

bool is_empty(const QuantizeParams& params) { return params.grid.rows == 0 || params.grid.columns == 0; }

std::string_view vector_unsupported_reason(const DeviceCall& /*call*/, const QuantizeParams& params) {
  if (is_empty(params)) return "the scale groups are empty";
  return params.groups_share_bytes() ? "a group of four-bit codes must have an even number of columns" : "";
}

void run_quantize_cpu(const DeviceCall& call, const QuantizeParams& params) {
  cpu::with_current_isa([&](auto isa) { quantize_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_dequantize_cpu(const DeviceCall& call, const QuantizeParams& params) {
  cpu::with_current_isa([&](auto isa) { dequantize_cpu<decltype(isa)::value>(call.context(), params); });
}

void quantize_reference(const DeviceCall& call, const QuantizeParams& params) {
  const ScaleGrid& grid = params.grid;
  if (params.dynamic)
    call.for_each_index(grid.groups(), grid.group_rows * grid.group_columns, ComputeGroupScale{params});
  call.for_each_index(grid.rows * grid.columns / codes_per_byte(params.rule.type), 1, EncodeByte{params});
}

void dequantize_reference(const DeviceCall& call, const QuantizeParams& params) {
  call.for_each_index(params.grid.rows * params.grid.columns, 1, DecodeElement{params});
}

constexpr Kernel<QuantizeParams> kQuantizeKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda_activations", Arch::kCuda, quantize_activations_cuda, quantize_activations_cuda_unsupported_reason},
    {"cuda", Arch::kCuda, quantize_cuda, vector_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_quantize_cpu, vector_unsupported_reason},
    {"reference", Arch::kAny, quantize_reference},
};

constexpr Kernel<QuantizeParams> kDequantizeKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, dequantize_cuda, vector_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_dequantize_cpu, vector_unsupported_reason},
    {"reference", Arch::kAny, dequantize_reference},
};

void quantize_dynamic(const Context& context, Operands operands, const CodeFormat& format, bool round_scale_up,
                      const detail::WeightPrefetch* prefetch) {
  constexpr Check kCheck("quantize");
  const Tensor& scale = operands.scale;
  kCheck.floating("x", operands.floats);
  const Granularity granularity = check_operands(kCheck, format, operands);
  if (is_mx(format.type)) {
    kCheck.dtype("scale", scale, {DType::kUInt8, DType::kFloat8E8M0});
  } else {
    kCheck.dtype("scale_dtype", scale, {DType::kFloat32, DType::kFloat16});
    kCheck.that(!round_scale_up || scale.dtype == DType::kFloat32, "round_scale_up needs float32 scales, got float16");
  }
  check_writable_rows(kCheck, "values", operands.codes);
  kCheck.that(row_stride(as_scale_matrix(granularity, scale)).has_value(),
              "scale must have evenly spaced rows, got strides ", scale.strides);

  const DeviceCall call(context, operands.floats.device);
  QuantizeParams params = make_params(call, granularity, format.type, operands);
  params.prefetch = prefetch;
  params.dynamic = true;
  params.rule.round_up = round_scale_up;
  // A group with no elements still gets a scale.
  if (params.grid.groups() > 0) run_kernel(kCheck, kQuantizeKernels, call, params);
}

}  // namespace

Shape values_shape(const CodeFormat& format, const Shape& x) {
  checked_granularity(Check("quantize"), format, x);
  return replace_last(x, 1, {x[-1] / codes_per_byte(format.type)});
}

Shape scale_shape(const CodeFormat& format, const Shape& x) {
  return shape_of_scale(checked_granularity(Check("quantize"), format, x), x);
}

void quantize(const Context& context, const Tensor& x, const CodeFormat& format, const Tensor& values,
              const Tensor& scale, bool round_scale_up) {
  quantize_dynamic(context, {x, values, scale, std::nullopt}, format, round_scale_up, nullptr);
}

void detail::quantize_dynamic_rows(const Context& context, const Tensor& x, const CodeFormat& format,
                                   const Tensor& codes, const Tensor& scale, const WeightPrefetch& prefetch) {
  quantize_dynamic(context, {x, codes, scale, std::nullopt}, format, false, &prefetch);
}

void quantize_with_scale(const Context& context, const Tensor& x, const CodeFormat& format, const Tensor& scale,
                         const std::optional<Tensor>& zero_point, const Tensor& values) {
  constexpr Check kCheck("quantize");
  Operands operands{x, values, scale, zero_point};
  kCheck.floating("x", x);
  kCheck.that(!is_mx(format.type), "scale cannot be given for ", code_type_name(format.type));
  kCheck.floating("scale", scale);
  const Granularity granularity = check_operands(kCheck, format, operands);
  check_writable_rows(kCheck, "values", values);

  const DeviceCall call(context, x.device);
  const QuantizeParams params = make_params(call, granularity, format.type, operands);
  if (!is_empty(params)) run_kernel(kCheck, kQuantizeKernels, call, params);
}

void dequantize(const Context& context, const Tensor& values, const CodeFormat& format, const Tensor& scale,
                const std::optional<Tensor>& zero_point, const Tensor& out) {
  constexpr Check kCheck("dequantize");
  Operands operands{out, values, scale, zero_point};
  kCheck.that(values.rank() >= 1, "values must have at least one axis");
  kCheck.floating("out_dtype", out);
  if (is_mx(format.type)) {
    kCheck.dtype("scale", scale, {DType::kUInt8, DType::kFloat8E8M0});
  } else {
    kCheck.floating("scale", scale);
  }
  const Granularity granularity = check_operands(kCheck, format, operands);
  check_writable_rows(kCheck, "out", out);

  const DeviceCall call(context, out.device);
  const QuantizeParams params = make_params(call, granularity, format.type, operands);
  if (!is_empty(params)) run_kernel(kCheck, kDequantizeKernels, call, params);
}

}  // namespace narrows
