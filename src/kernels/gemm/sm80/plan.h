// Launch plans of the mma.sync GEMM: pure functions of the sizes and the device.
#pragma once

#include <optional>

#include "cuda/device_props.h"
#include "kernels/gemm/sm80/kernel_config.h"

namespace narrows::gemm::sm80 {

/// What the heuristics choose.
struct TileConfig {
  /// An index into kTileShapes.
  int shape = 0;
  int ctas_per_sm = 1;
  bool stream_k = false;
  /// The stages whose packed weights load before pdl_wait.
  int early_stages = 1;
};

struct Plan {
  int shape = 0;
  TileScheduler scheduler;
  int stages = 0;
  int stage_bytes = 0;
  /// As group_bytes_in_k_block.
  int group_bytes = 0;
  int early_stages = 0;
  int shared_bytes = 0;
};

/// Unset if that tile is not compiled for the format, or does not fit the GPU.
std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile);
/// The same for a grouped GEMM, whose tile has the tiling's capacity.
std::optional<Plan> make_grouped_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile,
                                      const ExpertTiling& tiling);

TileConfig choose_tile_config(const GemmParams& params, const cuda::DeviceProps& gpu);

/// For up to `tokens` tokens, however they are routed, and two GEMMs over the same list. It is fastest for `expected`.
ExpertTiling choose_tiling(const cuda::DeviceProps& gpu, int64_t tokens, int64_t expected, int64_t experts,
                           const GemmParams& first, const GemmParams& second);
Plan plan_grouped(const GemmParams& params, const cuda::DeviceProps& gpu, const ExpertTiling& tiling);

/// For tests and tuning: the tile of this thread's dense GEMMs, in place of the heuristics'.
void force_tile_config(std::optional<TileConfig> tile);

}  // namespace narrows::gemm::sm80
