#include "ops/moe/experts/reference.h"

#include "core/views.h"
#include "kernels/gemm/operands.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

/// `input` has a row for each token, or for each slot.
Tensor project(const DeviceCall& call, const MoeParams& params, const Tensor& input, const QuantizedWeight& weight) {
  ExpertParams projection = describe_experts(weight, input.shape[0]);
  GemmParams& product = projection.product;
  const CodeBuffer codes = quantize_activations(call, input, weight.scheme(), product);
  Tensor results = call.scratch(DType::kFloat32, {params.slots(), product.n});
  product.out = results.data;
  call.for_each_index(results.numel(), product.k, ProjectSlot{params, projection, params.slots() / product.m});
  return results;
}

}  // namespace

void fused_moe_reference(const DeviceCall& call, const FusedMoeArguments& arguments, const MoeParams& params) {
  const Tensor gate_up = project(call, params, arguments.x, arguments.w_gate_up);
  call.for_each_index(gate_up.numel() / 2, 1, ActivateSlot{params, static_cast<float*>(gate_up.data)});
  const Tensor results = project(call, params, narrow(gate_up, 1, 0, params.intermediate), arguments.w_down);
  call.for_each_index(arguments.out.numel(), params.top_k, SumSlots{params, static_cast<const float*>(results.data)});
}

}  // namespace narrows
