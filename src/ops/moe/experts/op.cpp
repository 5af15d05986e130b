#include <limits>

#include "kernels/gemm/kernels.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

constexpr Check kCheck("fused_moe");

/// Pairs and columns are numbered in 32 bits, with room for padding.
constexpr int64_t kMaxSize = int64_t{1} << 30;

constexpr Kernel<MoeProblem> kKernels[] = {
#if NARROWS_WITH_CUDA
    {"sm90", Arch::kSm90, fused_moe_sm90, fused_moe_sm90_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, fused_moe_cpu, fused_moe_cpu_unsupported_reason},
    {"reference", Arch::kAny, fused_moe_reference},
};

void check_weight(std::string_view name, const QuantizedWeight& weight, Device device) {
  const Shape shape = weight.shape();
  kCheck.that(shape.rank() == 3, name, " must hold experts, as [E, N, K], got ", shape);
  kCheck.that(!describe(weight.scheme()).activation.is_static, name, " must quantize its input dynamically, got ",
              scheme_name(weight.scheme()));
  kCheck.that(shape[0] <= kMaxExperts, name, " may hold at most ", kMaxExperts, " experts, got ", shape[0]);
  kCheck.that(shape[1] <= kMaxSize && shape[2] <= kMaxSize, "the sizes of ", name, " may be at most ", kMaxSize,
              ", got ", shape);
  kCheck.device(name, weight.storage(), device);
}

void check_routing(const FusedMoeArguments& arguments) {
  const Tensor& ids = arguments.topk_ids;
  const int64_t tokens = arguments.x.shape[0];
  kCheck.dtype("topk_ids", ids, {DType::kInt32, DType::kInt64});
  kCheck.that(ids.rank() == 2 && ids.shape[0] == tokens, "topk_ids must be [", tokens, ", k], got ", ids.shape);
  kCheck.that(ids.numel() <= kMaxSize, "topk_ids may have at most ", kMaxSize, " elements, got ", ids.shape);
  kCheck.device("topk_ids", ids, arguments.x.device);
  kCheck.floating("topk_weights", arguments.topk_weights);
  kCheck.shape("topk_weights", arguments.topk_weights, ids.shape);
  kCheck.device("topk_weights", arguments.topk_weights, ids.device);
}

/// All but the addresses of the routing.
MoeParams make_params(const FusedMoeArguments& arguments) {
  const Tensor& x = arguments.x;
  check_weight("w_gate_up", arguments.w_gate_up, x.device);
  check_weight("w_down", arguments.w_down, x.device);
  const Shape down = arguments.w_down.shape();
  const Shape gate_up = {down[0], 2 * down[2], down[1]};
  kCheck.that(arguments.w_gate_up.shape() == gate_up, "w_gate_up must have shape ", gate_up, " to go with a w_down of ",
              down, ", got ", arguments.w_gate_up.shape());
  kCheck.floating("x", x);
  kCheck.that(x.rank() == 2 && x.shape[1] == down[1], "x must be [T, ", down[1], "], got ", x.shape);
  check_routing(arguments);
  const float limit = arguments.swiglu_limit.value_or(std::numeric_limits<float>::infinity());
  kCheck.that(limit > 0, "swiglu_limit must be positive, got ", limit);
  kCheck.dtype("out", arguments.out, {x.dtype});
  kCheck.shape("out", arguments.out, x.shape);
  kCheck.device("out", arguments.out, x.device);
  kCheck.contiguous("out", arguments.out);
  return {.tokens = x.shape[0],
          .top_k = arguments.topk_ids.shape[1],
          .experts = down[0],
          .hidden = down[1],
          .intermediate = down[2],
          .ids_are_int64 = arguments.topk_ids.dtype == DType::kInt64,
          .weight_dtype = arguments.topk_weights.dtype,
          .limit = limit,
          .out = arguments.out.data,
          .dtype = x.dtype};
}

}  // namespace

void fused_moe(const Context& context, const FusedMoeArguments& arguments) {
  MoeParams params = make_params(arguments);
  const GemmBackend backend = wanted_gemm_backend(context);
  const DeviceCall call(context, arguments.x.device);
  if (params.pairs() == 0) return call.fill_zero(arguments.out);
  const Tensor ids = call.contiguous(arguments.topk_ids);
  const Tensor weights = call.contiguous(arguments.topk_weights);
  params.ids = ids.data;
  params.weights = weights.data;
  run_kernel(kCheck, kKernels, call, MoeProblem{arguments, params},
             backend == GemmBackend::kReference ? "reference" : "");
}

}  // namespace narrows
