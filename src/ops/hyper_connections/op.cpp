#include "kernels/residual/checks.h"
#include "narrows/hyper_connections.h"
#include "ops/hyper_connections/reference.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

void run_pre_cpu(const DeviceCall& call, const HcPreParams& params) {
  cpu::with_current_isa([&](auto isa) { hc_pre_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_pre_reference(const DeviceCall& call, const HcPreParams& params) {
  const auto [tokens, streams, width, dtype] = params.shape;
  const Tensor scratch = call.scratch(DType::kFloat32, {tokens, count_mixes(streams) + 1});
  auto* acc = static_cast<float*>(scratch.data);
  call.for_each_index(scratch.numel(), int64_t{streams} * width, ReferenceGemm{params, acc});
  call.for_each_index(tokens, params.iterations * streams * streams, ReferenceCoefficients{params, acc});
  call.for_each_index(tokens * width, streams, ReferenceCollapse{params});
}

constexpr Kernel<HcPreParams> kPreKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, hc_pre_sm90, hc_pre_sm90_unsupported_reason},
#endif
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, hc_pre_cuda, hc_pre_cuda_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_pre_cpu},
    {"reference", Arch::kAny, run_pre_reference},
};

void run_post_cpu(const DeviceCall& call, const HcPostParams& params) {
  cpu::with_current_isa([&](auto isa) { hc_post_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_post_reference(const DeviceCall& call, const HcPostParams& params) {
  const ResidualShape& shape = params.shape;
  call.for_each_index(shape.tokens * shape.streams * shape.width, shape.streams, ReferencePost{params});
}

constexpr Kernel<HcPostParams> kPostKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, hc_post_cuda, hc_post_cuda_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_post_cpu},
    {"reference", Arch::kAny, run_post_reference},
};

}  // namespace

void hc_pre(const Context& context, const HcPreArguments& arguments, const HyperMix& out) {
  const ResidualCheck check("hc_pre", arguments.residual);
  const auto [tokens, streams, width, dtype] = check.residual_shape();
  check.input("weight", arguments.weight, DType::kFloat32, {count_mixes(streams), streams * width});
  check.input("scale", arguments.scale, DType::kFloat32, {3});
  check.input("bias", arguments.bias, DType::kFloat32, {count_mixes(streams)});
  if (arguments.pre_mix) check.input("pre_mix", *arguments.pre_mix, DType::kFloat32, {tokens, streams});
  constexpr int64_t kMaxIterations = 10000;  // A wild count would hold the device for hours.
  check.range("sinkhorn_iters", arguments.sinkhorn_iters, 1, kMaxIterations);
  const float norm_eps = check.epsilon("norm_eps", arguments.norm_eps);
  const float eps = check.epsilon("eps", arguments.eps);
  check.output("hidden", out.hidden, dtype, {tokens, width});
  check.output("pre", out.pre, DType::kFloat32, {tokens, streams});
  check.output("post", out.post, DType::kFloat32, {tokens, streams});
  check.output("comb", out.comb, DType::kFloat32, {tokens, streams, streams});

  const DeviceCall call(context, arguments.residual.device);
  if (tokens == 0) return;
  ResidualInputs inputs(call);
  const HcPreParams params{.shape = check.residual_shape(),
                           .residual = inputs.aligned_rows(arguments.residual),
                           .weight = inputs.aligned_rows(arguments.weight),
                           .scale = inputs.floats(arguments.scale),
                           .bias = inputs.floats(arguments.bias),
                           .pre_mix = arguments.pre_mix ? inputs.floats(*arguments.pre_mix) : nullptr,
                           .iterations = arguments.sinkhorn_iters,
                           .norm_eps = norm_eps,
                           .eps = eps,
                           .hidden = residual_view(out.hidden),
                           .pre = static_cast<float*>(out.pre.data),
                           .post = static_cast<float*>(out.post.data),
                           .comb = static_cast<float*>(out.comb.data)};
  run_kernel(check, kPreKernels, call, params);
}

void hc_post(const Context& context, const HcPostArguments& arguments, const Tensor& out) {
  const ResidualCheck check("hc_post", arguments.residual);
  const auto [tokens, streams, width, dtype] = check.residual_shape();
  check.input("hidden", arguments.hidden, dtype, {tokens, width});
  check.input("post", arguments.post, DType::kFloat32, {tokens, streams});
  check.input("comb", arguments.comb, DType::kFloat32, {tokens, streams, streams});
  check.output("out", out, dtype, arguments.residual.shape);

  const DeviceCall call(context, out.device);
  if (tokens == 0) return;
  ResidualInputs inputs(call);
  const HcPostParams params{.shape = check.residual_shape(),
                            .hidden = inputs.aligned_rows(arguments.hidden),
                            .residual = inputs.aligned_rows(arguments.residual),
                            .post = inputs.floats(arguments.post),
                            .comb = inputs.floats(arguments.comb),
                            .out = residual_view(out)};
  run_kernel(check, kPostKernels, call, params);
}

}  // namespace narrows
