// fused_moe for a few tokens, as two GEMV kernels. A token gets the bits that the grouped GEMM's chain gives it.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "core/views.h"
#include "cuda/host_tasks.h"
#include "kernels/gemm/gemv/launch.h"
#include "kernels/gemm/sm90/grouped/plan.h"
#include "ops/moe/experts/gemv/launch.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

namespace gemv = gemm::gemv;
using moe::GemvArguments;

bool uses_sm90(const DeviceCall& call) { return call.gpu().family == cuda::GpuFamily::kSm90; }

bool needs_wgmma(const DeviceCall& call, const GemmParams& gemm) {
  return uses_sm90(call) && !gemm.a_is_float && gemm.a_type == CodeType::kFp8;
}

/// Whether the grouped GEMM would apply the activation to its accumulators, with few tokens and so with any number.
bool chain_fuses_swiglu(const DeviceCall& call, const MoeParams& params, const GemmParams& gate_up) {
  if constexpr (NARROWS_WITH_SM90) {
    return uses_sm90(call) && params.is_plain_swiglu() &&
           gemm::sm90::can_fuse_swiglu(gate_up, {.capacity = gemm::sm90::kFirstDynamicN});
  }
  return false;
}

/// Plans a projection in which each token has `units` of `unit_strips` strips, none of which two CTAs can share.
bool plan_projection(const DeviceCall& call, int64_t units, int64_t unit_strips, GemvArguments& arguments) {
  const GemmParams& gemm = arguments.projection.gemm;
  const int64_t tokens = arguments.moe.tokens;
  const int64_t fewest = ceil_div(units, gemv::kMaxStrips / unit_strips);
  const int64_t ctas = std::min(units, round_up(fewest * tokens, call.gpu().sm_count) / tokens);
  const std::optional<gemv::Plan> plan =
      gemv::make_plan(gemm, call.gpu(),
                      {.strips = static_cast<int>(ceil_div(units, ctas) * unit_strips),
                       .tokens = arguments.is_down ? static_cast<int>(arguments.moe.top_k) : 1,
                       .may_split_k = gemm::traits_of(gemm.b.format).is_exact,
                       .warps_in_step = needs_wgmma(call, gemm) ? 4 : 1,
                       .starts_early = arguments.is_down});
  if (!plan) return false;
  arguments.plan = *plan;
  arguments.plan.expert_chunks = arguments.projection.expert_bytes / gemv::kChunkBytes;
  arguments.ctas = {FastDivmod(static_cast<int>(ctas))};
  return true;
}

struct Projections {
  GemvArguments gate_up;
  GemvArguments down;
};

/// Without the addresses of x and h. Nothing if shared memory is too small.
std::optional<Projections> plan_projections(const DeviceCall& call, const MoeProblem& problem) {
  const MoeParams& params = problem.params;
  const auto describe = [&](const QuantizedWeight& weight, bool is_down) {
    GemvArguments arguments = {.projection = describe_grouped_gemm(weight, params.tokens),
                               .plan = {},
                               .moe = params,
                               .ctas = {},
                               .gate_strips = FastDivmod(static_cast<int>(params.intermediate / gemv::kStripRows)),
                               .is_down = is_down};
    GemmParams& gemm = arguments.projection.gemm;
    gemm.a_dtype = gemm.out_dtype = params.dtype;
    gemm.quantizes_a = !gemm.a_is_float && (is_down || !problem.x_scale);
    return arguments;
  };
  Projections both = {describe(problem.w_gate_up, false), describe(problem.w_down, true)};
  GemmParams& first = both.gate_up.projection.gemm;
  GemmParams& second = both.down.projection.gemm;
  both.gate_up.rounds_gates = !chain_fuses_swiglu(call, params, first);
  if (both.gate_up.rounds_gates && second.quantizes_a) first.out_dtype = second.a_dtype = DType::kFloat32;
  const bool fits = plan_projection(call, params.top_k * both.gate_up.gate_strips.value(), 2, both.gate_up) &&
                    plan_projection(call, params.hidden / gemv::kStripRows, params.top_k, both.down);
  return fits ? std::optional(both) : std::nullopt;
}

void launch(const DeviceCall& call, const GemvArguments& arguments) {
  const GemmParams& gemm = arguments.projection.gemm;
  if constexpr (NARROWS_WITH_SM90) {
    if (needs_wgmma(call, gemm)) return moe::launch_gemv_sm90(arguments, call.stream());
  }
  gemm.a_is_float ? moe::launch_gemv<2>(arguments, call.stream()) : moe::launch_gemv<1>(arguments, call.stream());
}

}  // namespace

std::string_view fused_moe_gemv_unsupported_reason(const DeviceCall& call, const MoeProblem& problem) {
  const MoeParams& params = problem.params;
  if (params.counts != nullptr) return "it needs topk_ids";
  if (params.tokens > gemv::kMaxTokens || params.top_k > gemv::kMaxTokens) return "T and k may be at most 16";
  if (params.dtype == DType::kFloat32) return "the result must be bfloat16 or float16";
  for (const QuantizedWeight* weight : {&problem.w_gate_up, &problem.w_down}) {
    const GemmParams gemm = describe_gemm(*weight, 0);
    if (const std::string_view reason = gemv::unsupported_weight_reason(gemm); !reason.empty()) return reason;
    if (!gemv::is_compiled(gemm)) return "it is not compiled for this weight format";
    if (weight->nbytes() > gemv::kMaxWeightBytes) return "a weight may have at most 16 GiB";
    if (gemm.k != weight->shape()[2] || gemm.b.has_block_scales_by_row())
      return "a shard starts inside a block of scales";
  }
  if (!problem.x_scale) {
    GemmParams gemm = describe_gemm(problem.w_gate_up, params.tokens);
    gemm.a_dtype = params.dtype;
    if (!is_readable_in_place(call, problem.x, gemm)) return "the rows of x must be dense, and aligned to 16 bytes";
  }
  return plan_projections(call, problem) ? "" : "the activations do not fit in shared memory";
}

bool fused_moe_gemv_is_fastest(const DeviceCall& call, const MoeProblem& problem) {
  constexpr int64_t kMaxTokens = 8;
  // Each token reads its own experts. This much of reading one again takes about as long as the GEMV saves.
  constexpr double kMaxRepeatedBytes = 12 << 20;
  const MoeParams& params = problem.params;
  if (!call.on_gpu() || params.tokens > kMaxTokens) return false;
  const double chosen = std::min(static_cast<double>(params.top_k) / static_cast<double>(params.experts), 1.0);
  const auto tokens = static_cast<double>(params.tokens);
  const double repeated = tokens * chosen - (1 - std::pow(1 - chosen, tokens));
  return repeated * static_cast<double>(problem.w_gate_up.nbytes() + problem.w_down.nbytes()) <= kMaxRepeatedBytes &&
         fused_moe_gemv_unsupported_reason(call, problem).empty() &&
         // Its small reads of scales do not suit the link to the host.
         cuda::host_address(problem.w_down.storage().data) == nullptr;
}

void fused_moe_gemv(const DeviceCall& call, const MoeProblem& problem) {
  std::optional<Projections> both = plan_projections(call, problem);
  if (!both) throw std::logic_error("the GEMV has no plan for these experts");
  GemmParams& first = both->gate_up.projection.gemm;
  CodeBuffer tokens;
  if (problem.x_scale) {
    tokens = attach_activations(call, problem.x, *problem.x_scale, first);
  } else {
    attach_floats(problem.x, first);
  }
  const Tensor h = call.scratch(first.out_dtype, {problem.params.pairs(), problem.params.intermediate});
  first.out = h.data;
  attach_floats(h, both->down.projection.gemm);
  launch(call, both->gate_up);
  launch(call, both->down);
}

}  // namespace narrows
