#include <cstdint>

#include "core/views.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/operands.h"
#include "narrows/linear.h"

namespace narrows {
namespace {

constexpr Check kScaledMm("scaled_mm");
constexpr Check kLinear("linear");

/// Checks and records what the two operators have in common. `params` has its sizes already.
void check_output(const Check& check, const std::optional<Tensor>& bias, const Tensor& out, Device device,
                  GemmParams& params) {
  check.that(params.m <= kMaxGemmSize && params.n <= kMaxGemmSize && params.k <= kMaxGemmSize,
             "M, N and K may be at most ", kMaxGemmSize, ", got ", params.m, ", ", params.n, " and ", params.k);
  if (bias) {
    check.floating("bias", *bias);
    check.shape("bias", *bias, {params.n});
    check.device("bias", *bias, device);
    params.bias = bias->data;
    params.bias_dtype = bias->dtype;
  }
  check.floating("out_dtype", out);
  check.device("out", out, device);
  check.contiguous("out", out);
  params.out = out.data;
  params.out_dtype = out.dtype;
}

void check_scales(const ScaledMmArguments& arguments, GemmParams& params) {
  const Tensor& a_scale = arguments.a_scale;
  const Tensor& b_scale = arguments.b_scale;
  kScaledMm.dtype("a_scale", a_scale, {DType::kFloat32});
  kScaledMm.dtype("b_scale", b_scale, {DType::kFloat32});
  kScaledMm.device("a_scale", a_scale, arguments.a.device);
  kScaledMm.device("b_scale", b_scale, arguments.a.device);
  const CodeType type = arguments.a.dtype == DType::kInt8 ? CodeType::kInt8 : CodeType::kFp8;
  const bool in_blocks = a_scale.rank() == 2 || b_scale.rank() == 2;
  kScaledMm.that(!in_blocks || type == CodeType::kFp8, "a_scale and b_scale may have two axes for FP8 only, got ",
                 a_scale.shape, " and ", b_scale.shape, " with int8");
  set_plain_operands(params, type, in_blocks ? kScaleBlock : 0);
  if (in_blocks) {
    const int64_t blocks = ceil_div(params.k, kScaleBlock);
    kScaledMm.shape("a_scale", a_scale, {params.m, blocks});
    kScaledMm.shape("b_scale", b_scale, {ceil_div(params.n, kScaleBlock), blocks});
    params.a_scale_stride = 1;
    return;
  }
  const auto stride = [](std::string_view name, const Tensor& scale, int64_t size) -> int64_t {
    if (scale.rank() <= 1 && scale.numel() == 1) return size == 1 ? 1 : 0;
    kScaledMm.that(scale.shape == Shape{size}, name, " must have shape [", size, "] or one element, got ", scale.shape);
    return 1;
  };
  params.a_scale_stride = stride("a_scale", a_scale, params.m);
  params.b.scale_row_stride = stride("b_scale", b_scale, params.n);
}

GemmParams make_params(const ScaledMmArguments& arguments) {
  const Tensor& a = arguments.a;
  const Tensor& b = arguments.b;
  kScaledMm.dtype("a", a, {DType::kInt8, DType::kFloat8E4M3});
  kScaledMm.dtype("b", b, {a.dtype});
  kScaledMm.device("b", b, a.device);
  kScaledMm.that(a.rank() == 2 && a.shape[1] >= 1, "a must be [M, K] with K at least 1, got ", a.shape);
  kScaledMm.that(b.rank() == 2 && b.shape[0] >= 1 && b.shape[1] == a.shape[1], "b must be [N, ", a.shape[1],
                 "] with N at least 1, got ", b.shape);
  GemmParams params;
  params.m = a.shape[0];
  params.n = b.shape[0];
  params.k = a.shape[1];
  kScaledMm.that(a.dtype != DType::kInt8 || params.k <= kMaxInt8K, "int8 a and b may have at most ", kMaxInt8K,
                 " columns, so that int32 holds their sums, got ", params.k);
  check_scales(arguments, params);
  kScaledMm.shape("out", arguments.out, {params.m, params.n});
  check_output(kScaledMm, arguments.bias, arguments.out, a.device, params);
  return params;
}

GemmParams make_params(const LinearArguments& arguments) {
  const Tensor& x = arguments.x;
  const Tensor& storage = arguments.weight.storage();
  const Shape shape = arguments.weight.shape();
  kLinear.that(shape.rank() == 2, "weight must be one matrix [N, K], got ", shape);
  kLinear.that(x.rank() >= 1 && x.shape[-1] == shape[1], "x must be [..., ", shape[1], "], got ", x.shape);
  kLinear.that(x.device == storage.device, "x must be on the weight's device, ", storage.device, ", got ", x.device);
  if (arguments.x_scale) {
    check_quantized_input(kLinear, arguments.weight, x, *arguments.x_scale);
  } else {
    kLinear.floating("x", x);
  }
  GemmParams params = describe_gemm(arguments.weight, count_rows(x.shape));
  params.has_quantized_input = arguments.x_scale.has_value();
  params.batch_invariant = arguments.batch_invariant;
  if (params.a_is_float) params.a_dtype = operand_dtype(x.device, x.dtype);
  kLinear.shape("out", arguments.out, replace_last(x.shape, 1, {params.n}));
  check_output(kLinear, arguments.bias, arguments.out, x.device, params);
  return params;
}

/// Returns the owner of the memory that `params` then points at.
Tensor attach_bias(const DeviceCall& call, const std::optional<Tensor>& bias, GemmParams& params) {
  Tensor dense = bias ? call.contiguous(*bias) : Tensor();
  params.bias = dense.data;
  return dense;
}

template <class Arguments>
std::string kernel_name(const Check& check, void (*op)(const Context&, const Arguments&), Context context,
                        const Arguments& arguments) {
  KernelQuery query{std::string(check.op())};
  context.dry_run = &query;
  op(context, arguments);
  return query.chosen;
}

}  // namespace

void scaled_mm(const Context& context, const ScaledMmArguments& arguments) {
  GemmParams params = make_params(arguments);
  const DeviceCall call(context, arguments.a.device);
  if (params.m == 0) return;
  const CodeBuffer a = attach_activations(call, arguments.a, arguments.a_scale, params);
  const Tensor b = readable_codes(call, arguments.b);
  const Tensor b_scale = call.contiguous(arguments.b_scale);
  params.b.codes = static_cast<const uint8_t*>(b.data);
  params.b.row_bytes = b.strides[0];
  params.b.scale = static_cast<const float*>(b_scale.data);
  const Tensor bias = attach_bias(call, arguments.bias, params);
  run_gemm(kScaledMm, call, params);
}

void linear(const Context& context, const LinearArguments& arguments) {
  GemmParams params = make_params(arguments);
  const DeviceCall call(context, arguments.x.device);
  if (params.m == 0) return;
  const Tensor bias = attach_bias(call, arguments.bias, params);
  if (GemmParams fused = params;
      !arguments.x_scale && attach_unquantized(call, arguments.x, fused) && try_quantizing_gemm(kLinear, call, fused)) {
    return;
  }
  const WeightPrefetch prefetch =
      arguments.x_scale || params.a_is_float ? WeightPrefetch() : plan_weight_prefetch(call, params);
  const CodeBuffer activations = arguments.x_scale
                                     ? attach_activations(call, arguments.x, *arguments.x_scale, params)
                                     : prepare_activations(call, arguments.x, arguments.weight, params, prefetch);
  run_gemm(kLinear, call, params);
}

std::string which_kernel(const Context& context, const ScaledMmArguments& arguments) {
  return kernel_name(kScaledMm, scaled_mm, context, arguments);
}

std::string which_kernel(const Context& context, const LinearArguments& arguments) {
  return kernel_name(kLinear, linear, context, arguments);
}

}  // namespace narrows
