#include "ops/moe/experts/reference.h"

#include "core/views.h"
#include "kernels/gemm/operands.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

/// `input` has a row for each token, or for each pair.
Tensor project(const DeviceCall& call, const MoeParams& params, const Tensor& input, const QuantizedWeight& weight) {
  GroupedGemmParams projection = describe_grouped_gemm(weight, input.shape[0]);
  GemmParams& gemm = projection.gemm;
  const CodeBuffer codes = quantize_activations(call, input, weight.scheme(), gemm);
  Tensor results = call.scratch(DType::kFloat32, {params.pairs(), gemm.n});
  gemm.out = results.data;
  call.for_each_index(results.numel(), gemm.k, ProjectPair{params, projection, params.pairs() / gemm.m});
  return results;
}

}  // namespace

void fused_moe_reference(const DeviceCall& call, const MoeProblem& problem) {
  const FusedMoeArguments& arguments = problem.arguments;
  const MoeParams& params = problem.params;
  const Tensor gate_up = project(call, params, arguments.x, arguments.w_gate_up);
  call.for_each_index(gate_up.numel() / 2, 1, ActivatePair{params, static_cast<float*>(gate_up.data)});
  const Tensor results = project(call, params, narrow(gate_up, 1, 0, params.intermediate), arguments.w_down);
  call.for_each_index(arguments.out.numel(), params.top_k,
                      CombinePairs{params, static_cast<const float*>(results.data)});
}

}  // namespace narrows
