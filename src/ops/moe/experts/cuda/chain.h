// fused_moe on a GPU: dispatch, grouped GEMM, activation, grouped GEMM and combine, in one PDL chain. Where it can,
// the first GEMM does the activation too. docs/ops/moe.md explains the design.
#pragma once

#include "kernels/gemm/cuda/expert_tiles.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {

/// One kernel family's grouped GEMM.
struct GroupedGemm {
  gemm::ExpertTiling (*choose_tiling)(const cuda::DeviceProps& gpu, int64_t tokens, int64_t expected, int64_t experts,
                                      const GemmParams& first, const GemmParams& second);
  void (*run)(const DeviceCall& call, const GroupedGemmParams& params, const gemm::ExpertTiling& tiling,
              const gemm::GroupedWork& work);
  /// Null if it never can.
  bool (*can_fuse_swiglu)(const GemmParams& params, const gemm::ExpertTiling& tiling) = nullptr;
  /// Whether the first GEMM gains more from tokens that are sorted by expert than copying them costs. Null if never.
  bool (*wants_sorted_tokens)(const GemmParams& params, int64_t expected, int64_t experts) = nullptr;
};

void run_moe_chain(const DeviceCall& call, const MoeProblem& problem, const GroupedGemm& family);

}  // namespace narrows
