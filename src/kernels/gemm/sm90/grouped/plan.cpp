#include "kernels/gemm/sm90/grouped/plan.h"

#include <algorithm>
#include <stdexcept>

namespace narrows::gemm::sm90 {
namespace {

static_assert(kDynamicNs.back() == kMaxTileTokens);

/// From this many tokens an expert on average, promotion with block scales is faster unswapped.
constexpr int64_t kUnswappedLoad = 48;

/// 0 if the format has no such tile.
int largest_block_n(WeightFormat format, bool swap_ab) {
  int largest = 0;
  for (const CompiledTile& tile : policy_of(format).grouped) {
    if (tile.swap_ab == swap_ab) largest = std::max(largest, tile.block_n);
  }
  return largest;
}

bool suits_unswapped(const GemmParams& params) {
  const int block_n = largest_block_n(params.b.format, false);
  return block_n > 0 && allows_unswapped(params) && params.n % block_n == 0;
}

/// Swapped, that is the smallest kernel that holds the tiling's tokens.
KernelId kernel_for(WeightFormat format, const ExpertTiling& tiling) {
  for (const CompiledTile& tile : policy_of(format).grouped) {
    if (tile.swap_ab == tiling.swap_ab && tile.block_n >= tiling.capacity)
      return {format, tile.block_n, tile.swap_ab, true};
  }
  throw std::logic_error("no grouped GEMM kernel fits this tiling");
}

}  // namespace

ExpertTiling choose_tiling(int64_t tokens, int64_t expected, int64_t experts, const GemmParams& first,
                           const GemmParams& second) {
  ExpertTiling tiling = {.swap_ab = false, .capacity = kBlockM, .step = kWarpgroupM};
  if (expected < kUnswappedLoad * experts || !suits_unswapped(first) || !suits_unswapped(second)) {
    // Twice the average load holds most experts in one tile. More would only cost pipeline stages.
    const int largest = std::min(largest_block_n(first.b.format, true), largest_block_n(second.b.format, true));
    const int64_t wanted = std::clamp<int64_t>(ceil_div(2 * expected, experts), kDynamicNs.front(), largest);
    tiling = {.capacity = *std::lower_bound(kDynamicNs.begin(), kDynamicNs.end(), wanted), .step = kChunkN};
  }
  tiling.is_dynamic = true;
  return with_bounds(tiling, tokens, experts);
}

Plan plan_grouped(const GemmParams& params, const cuda::DeviceProps& gpu, const ExpertTiling& tiling) {
  Plan plan;
  plan.kernel = kernel_for(params.b.format, tiling);
  const KernelConfig config = configure(plan.kernel);
  // Converting weights is a long dependent chain in each K block, which a second CTA on the SM hides.
  const bool two_ctas = config.fits_two_ctas() && config.traits.converts_weights;
  const bool is_shallow = two_ctas || (config.fits_two_ctas() && config.traits.block_scaled);
  const TileConfig tile = {.block_n = tiling.swap_ab ? std::min(tiling.capacity, kGroupedStoreTokens) : config.block_n,
                           .swap_ab = tiling.swap_ab,
                           .ctas_per_sm = two_ctas ? 2 : 1,
                           .max_stages = is_shallow ? std::optional(kShallowStages) : std::nullopt};
  plan.scheduler =
      schedule_grouped(config.channels(), tiling, {params.m, params.n, params.k}, gpu.sm_count * tile.ctas_per_sm);
  plan.shared = arrange_shared(params, gpu, tile, plan.scheduler, config);
  return plan;
}

bool can_fuse_swiglu(const GemmParams& params, const ExpertTiling& tiling) {
  const KernelConfig config = configure(kernel_for(params.b.format, tiling));
  return config.can_fuse_swiglu() && can_store_by_tma(params) && params.n % kBlockM == 0 &&
         (params.b.group_size == 0 || params.b.group_size >= kBlockK || config.traits.group_scales_by_row);
}

bool wants_sorted_tokens(const GemmParams& params, int64_t expected, int64_t experts) {
  constexpr int64_t kHeavyLoad = 128;
  // Gathering costs a share of the GEMM, which grows with N, and the copy does not. That share is largest where
  // four-bit weights are upconverted to eight, and smallest with plain eight-bit weights.
  const FormatTraits traits = traits_of(params.b.format);
  const bool is_plain = !traits.converts_weights && !traits.block_scaled;
  const int64_t least_n = is_plain ? 4096 : (traits.converts_weights && traits.token_bytes == 1 ? 1024 : 2048);
  return expected >= kHeavyLoad * experts && params.n >= least_n;
}

int box_tokens(const TileScheduler& scheduler) {
  // Few copies for a full tile, and few wasted rows for a partial one.
  if (scheduler.tile_tokens % 48 == 0) return 48;
  return scheduler.tile_tokens / (scheduler.tile_tokens > kBlockM ? 4 : 2);
}

}  // namespace narrows::gemm::sm90
