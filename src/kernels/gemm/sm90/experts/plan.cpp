#include "kernels/gemm/sm90/experts/plan.h"

#include <algorithm>

namespace narrows::sm90 {
namespace {

/// The average tokens of an expert, from which on their block scales take longer to fold on the right.
constexpr int64_t kBusyLoad = 48;

bool suits_busy_tiles(const GemmParams& params) {
  return params.b.block_scaled && allows_tokens_left(params) && params.n % kBusyRows == 0;
}

Variant variant_of(const GemmParams& params, const Grouping& grouping) {
  if (grouping.tokens_left) return {params.kind(), kBusyRows, true, true};
  return {params.kind(), grouping.capacity <= kLightGroup ? kLightGroup : widest_group(params.kind()), false, true};
}

}  // namespace

Grouping choose_grouping(int64_t tokens, int64_t experts, const GemmParams& first, const GemmParams& second) {
  Grouping grouping = {.tokens_left = true, .capacity = kLeftLines, .step = kWarpgroupLines};
  if (tokens < kBusyLoad * experts || !suits_busy_tiles(first) || !suits_busy_tiles(second)) {
    // Twice the average load holds most experts whole. More would only take room from the weights' stages.
    const int widest = std::min(widest_group(first.kind()), widest_group(second.kind()));
    const int64_t wanted = std::clamp<int64_t>(ceil_div(2 * tokens, experts), kLightGroup, widest);
    grouping = {.capacity = *std::lower_bound(kGroupWidths.begin(), kGroupWidths.end(), wanted), .step = kChunkLines};
  }
  const int64_t used = std::min(experts, tokens);
  grouping.groups = static_cast<int>(used + (tokens - used) / grouping.capacity);
  grouping.tokens = static_cast<int>(tokens + used * (kGroupAlignment - 1));
  return grouping;
}

Plan plan_experts(const GemmParams& params, const cuda::DeviceProps& gpu, const Grouping& grouping) {
  Plan plan;
  plan.variant = variant_of(params, grouping);
  // Widening four-bit codes is a long chain for each slice, which a second block hides.
  const bool doubles = plan.variant.is_light() && plan.variant.has_four_bit_weights();
  const Choice choice = {.width = grouping.tokens_left ? kBusyRows : std::min(grouping.capacity, kGroupPassTokens),
                         .tokens_left = grouping.tokens_left,
                         .blocks_per_sm = doubles ? 2 : 1};
  DenseTiles& tiles = plan.tiles;
  tiles = {.tile_rows = plan.variant.rows(),
           .tile_tokens = grouping.capacity,
           .token_groups = grouping.groups,
           .row_groups = static_cast<int>(ceil_div(params.n, plan.variant.rows())),
           .slices = static_cast<int>(ceil_div(params.k, kSliceColumns))};
  tiles.band_jobs = FastDivmod(tiles.row_groups);
  tiles.clusters = std::min(tiles.jobs(), gpu.sm_count * choice.blocks_per_sm);
  plan.shared = arrange_shared(params, gpu, choice, tiles, plan.variant.has_sender());
  return plan;
}

bool can_gate(const GemmParams& params, const Grouping& grouping) {
  return variant_of(params, grouping).can_gate() && can_stage(params) && params.n % kLeftLines == 0 &&
         (params.b.group_size == 0 || params.b.group_size >= kSliceColumns);
}

int box_tokens(const DenseTiles& tiles) {
  // Few copies for a full tile, and few spare rows for the others.
  if (tiles.tile_tokens % 48 == 0) return 48;
  return tiles.tile_tokens / (tiles.tile_tokens > kLeftLines ? 4 : 2);
}

}  // namespace narrows::sm90
