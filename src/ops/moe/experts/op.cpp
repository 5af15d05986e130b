#include "kernels/gemm/kernels.h"
#include "ops/moe/experts/kernels.h"
#include "runtime/inputs.h"

namespace narrows {
namespace {

constexpr Check kFused("fused_moe");
constexpr Check kBatched("batched_moe");

/// Pairs and columns are numbered in 32 bits, with room for padding.
constexpr int64_t kMaxSize = int64_t{1} << 30;

constexpr Kernel<MoeProblem> kKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, fused_moe_sm90, fused_moe_sm90_unsupported_reason},
#endif
#if NARROWS_WITH_SM80
    {"sm80", Arch::kSm80, fused_moe_sm80},
#endif
#if NARROWS_WITH_CUDA
    {"cuda_gemv", Arch::kCuda, fused_moe_gemv, fused_moe_gemv_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, fused_moe_cpu, fused_moe_cpu_unsupported_reason},
    {"reference", Arch::kAny, fused_moe_reference},
};

void check_weight(const Check& check, std::string_view name, const QuantizedWeight& weight, Device device) {
  const Shape shape = weight.shape();
  check.that(shape.rank() == 3, name, " must hold experts, as [E, N, K], got ", shape);
  check.that(!describe(weight.scheme()).activation.is_static, name, " must quantize its input dynamically, got ",
             scheme_name(weight.scheme()));
  check.that(shape[0] <= kMaxExperts, name, " may hold at most ", kMaxExperts, " experts, got ", shape[0]);
  check.that(shape[1] <= kMaxSize && shape[2] <= kMaxSize, "the sizes of ", name, " may be at most ", kMaxSize,
             ", got ", shape);
  check.device(name, weight.storage(), device);
}

void check_bias(const Check& check, std::string_view name, const std::optional<Tensor>& bias,
                const QuantizedWeight& weight) {
  if (!bias) return;
  check.floating(name, *bias);
  check.shape(name, *bias, replace_last(weight.shape(), 1));
  check.device(name, *bias, weight.storage().device);
}

/// Checks what the two operators share, apart from the shape of x.
template <class Arguments>
MoeProblem describe_experts(const Check& check, const Arguments& arguments) {
  const Tensor& x = arguments.x;
  check_weight(check, "w_gate_up", arguments.w_gate_up, x.device);
  check_weight(check, "w_down", arguments.w_down, x.device);
  const Shape down = arguments.w_down.shape();
  const Shape gate_up = {down[0], 2 * down[2], down[1]};
  check.that(arguments.w_gate_up.shape() == gate_up, "w_gate_up must have shape ", gate_up, " to go with a w_down of ",
             down, ", got ", arguments.w_gate_up.shape());
  check_bias(check, "gate_up_bias", arguments.gate_up_bias, arguments.w_gate_up);
  check_bias(check, "down_bias", arguments.down_bias, arguments.w_down);
  if (arguments.x_scale) {
    check_quantized_input(check, arguments.w_gate_up, x, *arguments.x_scale);
    check.floating("out_dtype", arguments.out);
  } else {
    check.floating("x", x);
    check.dtype("out", arguments.out, {x.dtype});
  }
  check.shape("out", arguments.out, x.shape);
  check.device("out", arguments.out, x.device);
  check.contiguous("out", arguments.out);
  return {x,
          arguments.x_scale,
          arguments.w_gate_up,
          arguments.w_down,
          {.tokens = count_rows(x.shape),
           .top_k = 1,
           .experts = down[0],
           .hidden = down[1],
           .intermediate = down[2],
           .activation = GatedActivation::checked(check, arguments.activation, "swiglu_limit", arguments.swiglu_limit),
           .out = arguments.out.data,
           .dtype = arguments.out.dtype}};
}

void check_routing(const FusedMoeArguments& arguments) {
  const Tensor& ids = arguments.topk_ids;
  const int64_t tokens = arguments.x.shape[0];
  kFused.dtype("topk_ids", ids, {DType::kInt32, DType::kInt64});
  kFused.that(ids.rank() == 2 && ids.shape[0] == tokens, "topk_ids must be [", tokens, ", k], got ", ids.shape);
  kFused.that(ids.numel() <= kMaxSize, "topk_ids may have at most ", kMaxSize, " elements, got ", ids.shape);
  kFused.device("topk_ids", ids, arguments.x.device);
  kFused.floating("topk_weights", arguments.topk_weights);
  kFused.shape("topk_weights", arguments.topk_weights, ids.shape);
  kFused.device("topk_weights", arguments.topk_weights, ids.device);
}

template <class Arguments>
void attach_biases(const Arguments& arguments, Inputs& inputs, MoeParams& params) {
  const auto bias = [&](const std::optional<Tensor>& tensor) {
    return tensor ? ExpertBias{inputs.keep(*tensor).data, tensor->dtype, tensor->shape[1]} : ExpertBias();
  };
  params.gate_up_bias = bias(arguments.gate_up_bias);
  params.down_bias = bias(arguments.down_bias);
}

std::string_view preferred_kernel(const DeviceCall& call, [[maybe_unused]] const MoeProblem& problem) {
  if (wanted_gemm_backend(call.context()) == GemmBackend::kReference) return "reference";
  if constexpr (NARROWS_WITH_CUDA) {
    if (fused_moe_gemv_is_fastest(call, problem)) return "cuda_gemv";
  }
  return "";
}

void run(const Check& check, const DeviceCall& call, const MoeProblem& problem) {
  run_kernel(check, kKernels, call, problem, preferred_kernel(call, problem));
}

}  // namespace

MoeProblem check_fused_moe(const FusedMoeArguments& arguments) {
  const Tensor& x = arguments.x;
  MoeProblem problem = describe_experts(kFused, arguments);
  MoeParams& params = problem.params;
  kFused.that(x.rank() == 2 && x.shape[1] == params.hidden, "x must be [T, ", params.hidden, "], got ", x.shape);
  check_routing(arguments);
  params.top_k = arguments.topk_ids.shape[1];
  problem.expected_pairs = params.pairs();
  return problem;
}

MoeParams fused_moe_params(const FusedMoeArguments& arguments, MoeParams params, Inputs& inputs) {
  params.ids = inputs.keep(arguments.topk_ids).data;
  params.ids_are_int64 = arguments.topk_ids.dtype == DType::kInt64;
  params.weights = inputs.keep(arguments.topk_weights).data;
  params.weight_dtype = arguments.topk_weights.dtype;
  params.weights_on_input = arguments.weights_on_input;
  attach_biases(arguments, inputs, params);
  return params;
}

void fused_moe(const Context& context, const FusedMoeArguments& arguments) {
  MoeProblem problem = check_fused_moe(arguments);
  const DeviceCall call(context, arguments.x.device);
  if (problem.params.pairs() == 0) return call.fill_zero(arguments.out);
  Inputs inputs(call);
  problem.params = fused_moe_params(arguments, problem.params, inputs);
  run(kFused, call, problem);
}

void batched_moe(const Context& context, const BatchedMoeArguments& arguments) {
  const Tensor& x = arguments.x;
  MoeProblem problem = describe_experts(kBatched, arguments);
  MoeParams& params = problem.params;
  kBatched.that(x.rank() == 3 && x.shape[0] == params.experts && x.shape[2] == params.hidden, "x must be [",
                params.experts, ", R, ", params.hidden, "], got ", x.shape);
  kBatched.that(params.tokens <= kMaxSize, "x may have at most ", kMaxSize, " rows, got ", x.shape);
  kBatched.dtype("counts", arguments.counts, {DType::kInt32});
  kBatched.shape("counts", arguments.counts, {params.experts});
  kBatched.device("counts", arguments.counts, x.device);
  const int64_t expected_rows = arguments.expected_rows.value_or(x.shape[1]);
  kBatched.that(expected_rows >= 0, "expected_rows must be at least 0, got ", expected_rows);
  problem.expected_pairs = params.experts * smaller(expected_rows, x.shape[1]);

  const DeviceCall call(context, x.device);
  if (params.tokens == 0) return;
  Inputs inputs(call);
  params.counts = static_cast<const int32_t*>(inputs.keep(arguments.counts).data);
  params.rows_per_expert = FastDivmod(static_cast<int>(x.shape[1]));
  attach_biases(arguments, inputs, params);
  run(kBatched, call, problem);
}

}  // namespace narrows
