#include "ops/moe/experts/reference.h"

#include "core/views.h"
#include "kernels/gemm/operands.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

/// `projection` has a row of activations for each token, or for each pair.
Tensor project(const DeviceCall& call, const MoeParams& params, GroupedGemmParams projection) {
  GemmParams& gemm = projection.gemm;
  Tensor results = call.scratch(DType::kFloat32, {params.pairs(), gemm.n});
  gemm.out = results.data;
  call.for_each_index(results.numel(), gemm.k, ProjectPair{params, projection, params.pairs() / gemm.m});
  return results;
}

}  // namespace

void fused_moe_reference(const DeviceCall& call, const MoeProblem& problem) {
  const MoeParams& params = problem.params;
  GroupedGemmParams first = describe_grouped_gemm(problem.w_gate_up, params.tokens);
  const CodeBuffer tokens = problem.token_codes(call, first.gemm);
  const Tensor gate_up = project(call, params, first);
  call.for_each_index(gate_up.numel() / 2, 1, ActivatePair{params, static_cast<float*>(gate_up.data)});
  GroupedGemmParams second = describe_grouped_gemm(problem.w_down, params.pairs());
  const CodeBuffer activations =
      prepare_activations(call, narrow(gate_up, 1, 0, params.intermediate), problem.w_down, second.gemm);
  const Tensor results = project(call, params, second);
  call.for_each_index(params.tokens * params.hidden, params.top_k,
                      CombinePairs{params, static_cast<const float*>(results.data)});
}

}  // namespace narrows
