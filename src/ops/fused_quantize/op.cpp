#include "core/views.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/operands.h"
#include "narrows/detail/float_steps.h"
#include "ops/fused_quantize/reference.h"

namespace narrows {
namespace {

constexpr Check kNorm("rms_norm_quantize");
constexpr Check kGated("gated_quantize");

/// The unfused kernels: compute(params) writes the floats, which `quantize` reads back.
template <class Params, class Compute>
void compute_then_quantize(const DeviceCall& call, const FusedQuantizeProblem<Params>& problem, Compute compute) {
  Params params = problem.params;
  const Shape& shape = problem.out.values.shape;
  const Tensor y = params.y.data == nullptr ? call.scratch(params.y.dtype, shape)
                                            : Tensor::contiguous(params.y.data, params.y.dtype, shape, call.device());
  params.y.data = y.data;
  compute(params);
  quantize(call.context(), y, problem.format, problem.out.values, problem.out.scale);
}

template <class Params>
void compute_cpu(const DeviceCall& call, const Params& params) {
  cpu::with_current_isa([&](auto isa) {
    call.for_each_on_host(params.y.rows, params.y.columns,
                          [&](int64_t row) { compute_row_cpu<decltype(isa)::value>(params, row); });
  });
}

template <class Params>
void run_cpu(const DeviceCall& call, const FusedQuantizeProblem<Params>& problem) {
  compute_then_quantize(call, problem, [&](const Params& params) { compute_cpu(call, params); });
}

void compute_reference(const DeviceCall& call, const NormParams& params) {
  call.for_each_index(params.y.rows, params.y.columns, NormalizeRow{params});
}

void compute_reference(const DeviceCall& call, const GatedParams& params) {
  call.for_each_index(params.y.rows * params.y.columns, 1, ActivateElement{params});
}

template <class Params>
void run_reference(const DeviceCall& call, const FusedQuantizeProblem<Params>& problem) {
  compute_then_quantize(call, problem, [&](const Params& params) { compute_reference(call, params); });
}

template <class Params>
constexpr Kernel<FusedQuantizeProblem<Params>> kKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, fused_quantize_cuda<Params>, fused_quantize_cuda_unsupported_reason<Params>},
#endif
    {"cpu", Arch::kCpu, run_cpu<Params>},
    {"reference", Arch::kAny, run_reference<Params>},
};

/// `shape` is that of the floats.
FloatResult check_output(const Check& check, const QuantizedOutput& out, const Shape& shape, const Tensor& input) {
  check_quantized_input(check, out.scheme, "values", out.values, "scale", out.scale, shape, input.device);
  check.contiguous("values", out.values);
  const Tensor scale_rows = out.scale.rank() == shape.rank() ? out.scale : repeat(out.scale, -1, 1);
  check.that(row_stride(scale_rows).has_value(), "scale must have evenly spaced rows, got strides ", out.scale.strides);
  if (out.prefetch) {
    check.that(out.prefetch->shape().rank() == 2, "prefetch must be one matrix [N, K], got ", out.prefetch->shape());
    check.device("prefetch", out.prefetch->storage(), input.device);
  }
  return {count_rows(shape), shape[-1], input.dtype};
}

template <class Params>
void run(const Check& check, const DeviceCall& call, const Params& params, const QuantizedOutput& out) {
  WeightPrefetch prefetch;
  if (out.prefetch && call.on_gpu()) {
    GemmParams gemm = describe_gemm(*out.prefetch, params.y.rows);
    gemm.out_dtype = params.y.dtype;
    gemm.has_quantized_input = true;
    prefetch = plan_weight_prefetch(call, gemm);
  }
  run_kernel(check, kKernels<Params>, call,
             FusedQuantizeProblem<Params>{params, out, activation_format(out.scheme), prefetch});
}

int64_t stride_of(const Tensor& rows) { return count_rows(rows.shape) == 1 ? 0 : row_stride(rows).value_or(0); }

}  // namespace

void rms_norm_quantize(const Context& context, const RmsNormQuantizeArguments& arguments) {
  const Tensor& x = arguments.x;
  kNorm.floating("x", x);
  kNorm.that(x.rank() >= 1 && x.shape[-1] >= 1, "x must be [..., K] with K at least 1, got ", x.shape);
  kNorm.floating("weight", arguments.weight);
  kNorm.shape("weight", arguments.weight, {x.shape[-1]});
  kNorm.device("weight", arguments.weight, x.device);
  kNorm.that(arguments.eps >= 0 && is_finite(arguments.eps), "eps must be finite and at least 0, got ", arguments.eps);
  kNorm.that(is_finite(arguments.weight_offset), "weight_offset must be finite, got ", arguments.weight_offset);
  kNorm.that(arguments.residual.has_value() == arguments.residual_out.has_value(),
             "residual and residual_out must be given together");
  const auto like_x = [&](std::string_view name, const std::optional<Tensor>& tensor, bool is_output) -> void* {
    if (!tensor) return nullptr;
    kNorm.dtype(name, *tensor, {x.dtype});
    kNorm.shape(name, *tensor, x.shape);
    kNorm.device(name, *tensor, x.device);
    if (is_output) kNorm.contiguous(name, *tensor);
    return tensor->data;
  };
  like_x("residual", arguments.residual, false);
  NormParams params = {.y = check_output(kNorm, arguments.out, x.shape, x),
                       .residual_out = like_x("residual_out", arguments.residual_out, true),
                       .eps = arguments.eps,
                       .weight_offset = arguments.weight_offset};
  params.y.data = like_x("normalized", arguments.normalized, true);

  const DeviceCall call(context, x.device);
  if (params.y.rows == 0) return;
  const Tensor rows = call.dense_rows(x);
  const Tensor residual = arguments.residual ? call.dense_rows(*arguments.residual) : Tensor();
  const Tensor weight =
      call.contiguous(arguments.weight, arguments.weight.dtype == x.dtype ? x.dtype : DType::kFloat32);
  params.x = rows.data;
  params.x_stride = stride_of(rows);
  params.residual = residual.data;
  params.residual_stride = arguments.residual ? stride_of(residual) : 0;
  params.weight = weight.data;
  params.weight_dtype = weight.dtype;
  run(kNorm, call, params, arguments.out);
}

void gated_quantize(const Context& context, const GatedQuantizeArguments& arguments) {
  const Tensor& gate_up = arguments.gate_up;
  kGated.floating("gate_up", gate_up);
  kGated.that(gate_up.rank() >= 1 && gate_up.shape[-1] >= 2 && gate_up.shape[-1] % 2 == 0,
              "gate_up must be [..., 2K] with K at least 1, got ", gate_up.shape);
  const Shape shape = replace_last(gate_up.shape, 1, {gate_up.shape[-1] / 2});
  GatedParams params = {.y = check_output(kGated, arguments.out, shape, gate_up),
                        .activation = GatedActivation::checked(kGated, arguments.activation, "limit", arguments.limit)};

  const DeviceCall call(context, gate_up.device);
  if (params.y.rows == 0) return;
  const Tensor rows = call.dense_rows(gate_up);
  params.gate_up = rows.data;
  params.stride = stride_of(rows);
  run(kGated, call, params, arguments.out);
}

void detail::rms_norm(const Context& context, const Tensor& x, const std::optional<Tensor>& update,
                      const Tensor& weight, float eps, const Tensor& y) {
  compute_cpu(DeviceCall(context, {}), NormParams{.y = {y.shape[0], y.shape[1], y.dtype, y.data},
                                                  .x = x.data,
                                                  .x_stride = y.shape[1],
                                                  .residual = update ? update->data : nullptr,
                                                  .residual_out = update ? x.data : nullptr,
                                                  .residual_stride = y.shape[1],
                                                  .weight = weight.data,
                                                  .weight_dtype = weight.dtype,
                                                  .eps = eps});
}

void detail::gated_activation(const Context& context, const Tensor& gate_up, Activation activation, const Tensor& y) {
  compute_cpu(DeviceCall(context, {}),
              GatedParams{.y = {y.shape[0], y.shape[1], y.dtype, y.data},
                          .gate_up = gate_up.data,
                          .stride = gate_up.shape[1],
                          .activation = GatedActivation::checked(kGated, activation, "limit", {})});
}

}  // namespace narrows
