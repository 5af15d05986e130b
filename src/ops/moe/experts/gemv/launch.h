// The entries to the experts' GEMV kernels. One kernel serves both projections.
#pragma once

#include "kernels/gemm/gemv/plan.h"
#include "ops/moe/experts/params.h"

namespace narrows::moe {

struct GemvArguments {
  /// A token's `h` has top_k rows, of which the first are those of its pairs that have an expert.
  GroupedGemmParams projection;
  gemm::gemv::Plan plan;
  MoeParams moe;
  /// The CTAs of one token.
  gemm::gemv::Partition ctas;
  /// In the gate's rows.
  FastDivmod gate_strips{1};
  bool is_down = false;
  /// Whether gate and up are rounded to moe.dtype before the activation.
  bool rounds_gates = false;
};

/// Each width of activations is compiled in a file of its own.
template <int kTokenBytes>
void launch_gemv(const GemvArguments& arguments, void* stream);

/// For FP8 activations, where the grouped GEMM uses WGMMA.
void launch_gemv_sm90(const GemvArguments& arguments, void* stream);

}  // namespace narrows::moe
