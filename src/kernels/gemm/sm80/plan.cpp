#include "kernels/gemm/sm80/plan.h"

#include <algorithm>

namespace narrows::gemm::sm80 {
namespace {

/// Left free on an SM where it costs no stage that matters, for a CTA of the kernel before or after.
constexpr int kNeighbourBytes = 2048;
/// One stage is read while another loads.
constexpr int kMinStages = 2;
constexpr int kEnoughStages = 4;

/// Fills in the stages, for CTAs with at most `k_blocks` each.
std::optional<Plan> with_stages(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile,
                                const TileScheduler& scheduler) {
  const KernelConfig config = configure(params.b.format, tile.shape);
  if (!config.is_compiled() || tile.ctas_per_sm > config.max_ctas_per_sm()) return std::nullopt;
  Plan plan = {.shape = tile.shape, .scheduler = scheduler, .group_bytes = group_bytes_in_k_block(params.b)};
  const int64_t scale_bytes = config.traits.block_scaled ? (config.channels + config.tokens) * size_of(DType::kFloat32)
                                                         : config.channels / kFragmentTile * plan.group_bytes;
  plan.stage_bytes = config.scales_offset() + static_cast<int>(round_up(scale_bytes, kRowBytes));
  const int budget = gpu.shared_bytes_for(tile.ctas_per_sm);
  const int fitting =
      std::max(std::min(budget / plan.stage_bytes, kEnoughStages), (budget - kNeighbourBytes) / plan.stage_bytes);
  if (fitting < kMinStages) return std::nullopt;
  plan.stages = static_cast<int>(std::min<int64_t>({fitting, config.max_stages(), scheduler.cta_k_blocks() + 1}));
  plan.shared_bytes = plan.stages * plan.stage_bytes;
  plan.early_stages = params.b_is_packed ? std::min(tile.early_stages, plan.stages - 1) : 0;
  return plan;
}

}  // namespace

std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile) {
  const TileShape& shape = kTileShapes.at(tile.shape);
  if (tile.stream_k && !stream_k_can_count(shape.channels, shape.tokens, {params.m, params.n, params.k}))
    return std::nullopt;
  return with_stages(params, gpu, tile,
                     schedule_dense({.tile_channels = shape.channels, .tile_tokens = shape.tokens},
                                    {params.m, params.n, params.k}, gpu.sm_count * tile.ctas_per_sm, tile.stream_k));
}

std::optional<Plan> make_grouped_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile,
                                      const ExpertTiling& tiling) {
  const TileShape& shape = kTileShapes.at(tile.shape);
  if (shape.tokens != tiling.capacity) return std::nullopt;
  return with_stages(
      params, gpu, tile,
      schedule_grouped(shape.channels, tiling, {params.m, params.n, params.k}, gpu.sm_count * tile.ctas_per_sm));
}

}  // namespace narrows::gemm::sm80
