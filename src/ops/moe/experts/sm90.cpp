// fused_moe on Hopper's grouped GEMM.
#include "kernels/gemm/sm90/grouped/plan.h"
#include "ops/moe/experts/cuda/chain.h"

namespace narrows {

std::string_view fused_moe_sm90_unsupported_reason(const DeviceCall& /*call*/, const MoeProblem& problem) {
  const auto is_compiled = [](const QuantizedWeight& weight) {
    return gemm::sm90::has_grouped_kernels(describe_gemm(weight, 0).b.format);
  };
  return is_compiled(problem.w_gate_up) && is_compiled(problem.w_down) ? ""
                                                                       : "it is not compiled for this weight format";
}

void fused_moe_sm90(const DeviceCall& call, const MoeProblem& problem) {
  const auto choose_tiling = [](const cuda::DeviceProps& /*gpu*/, int64_t tokens, int64_t expected, int64_t experts,
                                const GemmParams& first, const GemmParams& second) {
    return gemm::sm90::choose_tiling(tokens, expected, experts, first, second);
  };
  run_moe_chain(
      call, problem,
      {choose_tiling, gemm::sm90::run_grouped_gemm, gemm::sm90::can_fuse_swiglu, gemm::sm90::wants_sorted_tokens});
}

}  // namespace narrows
