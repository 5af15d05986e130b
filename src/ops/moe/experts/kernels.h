// The kernels of fused_moe and batched_moe.
#pragma once

#include <string_view>

#include "kernels/gemm/operands.h"
#include "narrows/moe.h"
#include "ops/moe/experts/params.h"
#include "runtime/inputs.h"

namespace narrows {

struct MoeProblem {
  /// [..., H]: floats, or codes with `x_scale`.
  const Tensor& x;
  const std::optional<Tensor>& x_scale;
  const QuantizedWeight& w_gate_up;
  const QuantizedWeight& w_down;
  MoeParams params = {};
  /// About how many pairs have an expert.
  int64_t expected_pairs = 0;

  /// Points `gemm`, which has a row for each token, at their activations.
  [[nodiscard]] CodeBuffer token_codes(const DeviceCall& call, GemmParams& gemm) const {
    if (x_scale) return attach_activations(call, x, *x_scale, gemm);
    gemm.a_dtype = operand_dtype(x.device, x.dtype);
    return prepare_activations(call, x, w_gate_up, gemm);
  }
};

/// Throws for a bad argument. The result lacks the addresses of the routing and the biases.
MoeProblem check_fused_moe(const FusedMoeArguments& arguments);
/// The params of check_fused_moe, with those addresses.
MoeParams fused_moe_params(const FusedMoeArguments& arguments, MoeParams params, Inputs& inputs);

void fused_moe_reference(const DeviceCall& call, const MoeProblem& problem);

std::string_view fused_moe_cpu_unsupported_reason(const DeviceCall& call, const MoeProblem& problem);
void fused_moe_cpu(const DeviceCall& call, const MoeProblem& problem);

std::string_view fused_moe_gemv_unsupported_reason(const DeviceCall& call, const MoeProblem& problem);
/// Whether it serves the call, and sooner than the grouped GEMM.
bool fused_moe_gemv_is_fastest(const DeviceCall& call, const MoeProblem& problem);
void fused_moe_gemv(const DeviceCall& call, const MoeProblem& problem);

void fused_moe_sm80(const DeviceCall& call, const MoeProblem& problem);

std::string_view fused_moe_sm90_unsupported_reason(const DeviceCall& call, const MoeProblem& problem);
void fused_moe_sm90(const DeviceCall& call, const MoeProblem& problem);

}  // namespace narrows
