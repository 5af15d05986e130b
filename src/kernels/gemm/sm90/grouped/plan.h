// Launch plans of the grouped GEMM. The host knows only the experts' average load, so each tile adapts to its own.
#pragma once

#include "kernels/gemm/cuda/expert_tiles.h"
#include "kernels/gemm/grouped_params.h"
#include "kernels/gemm/sm90/plan.h"
#include "runtime/device_call.h"

namespace narrows::gemm::sm90 {

inline bool has_grouped_kernels(WeightFormat format) { return !policy_of(format).grouped.empty(); }

/// For up to `tokens` tokens, however they are routed, and two GEMMs over the same list. It is fastest for `expected`.
ExpertTiling choose_tiling(int64_t tokens, int64_t expected, int64_t experts, const GemmParams& first,
                           const GemmParams& second);

Plan plan_grouped(const GemmParams& params, const cuda::DeviceProps& gpu, const ExpertTiling& tiling);

/// Whether GroupedWork::swiglu_limit may be set. Each half of a tile's group scales must be contiguous.
bool can_fuse_swiglu(const GemmParams& params, const ExpertTiling& tiling);

/// Whether loading `expected` tokens by TMA, and not gathering them, saves more time than a sorted copy of them takes.
bool wants_sorted_tokens(const GemmParams& params, int64_t expected, int64_t experts);

/// The tokens in one TMA box. It divides the tiling's capacity.
int box_tokens(const TileScheduler& scheduler);

/// Writes only the rows of `out` that are in some tile, and reads only the experts that have one.
void run_grouped_gemm(const DeviceCall& call, const GroupedGemmParams& params, const ExpertTiling& tiling,
                      const GroupedWork& work);

/// Each format's is compiled in a file of its own.
template <WeightFormat kFormat>
void launch_grouped(const DeviceCall& call, const GroupedGemmParams& params, const Plan& plan, const GroupedWork& work);

}  // namespace narrows::gemm::sm90
