#include "gemm/sm90/experts/plan.h"

#include <algorithm>

namespace narrows::sm90 {

Grouping choose_grouping(int64_t tokens, int64_t experts, int widest) {
  // Twice the average load holds most experts whole. More would only take room from the weights' stages.
  const int64_t wanted = std::clamp<int64_t>(ceil_div(2 * tokens, experts), kLightGroup, widest);
  const int capacity = *std::lower_bound(kGroupWidths.begin(), kGroupWidths.end(), wanted);
  const int64_t used = std::min(experts, tokens);
  return {.capacity = capacity,
          .groups = static_cast<int>(used + (tokens - used) / capacity),
          .tokens = static_cast<int>(tokens + used * (kGroupAlignment - 1))};
}

Plan plan_experts(const GemmParams& params, const cuda::DeviceFacts& gpu, const Grouping& grouping) {
  const bool is_light = grouping.capacity <= kLightGroup;
  // Widening four-bit codes is a long chain for each slice, which a second block hides.
  const bool doubles = is_light && params.b.type == CodeType::kInt4;
  const Choice choice = {.width = std::min(grouping.capacity, kGroupPassTokens), .blocks_per_sm = doubles ? 2 : 1};
  Plan plan;
  plan.variant = {
      .kind = params.kind(), .width = is_light ? kLightGroup : widest_group(params.kind()), .grouped = true};
  DenseTiles& tiles = plan.tiles;
  tiles = {.tile_rows = kLeftLines,
           .tile_tokens = grouping.capacity,
           .token_groups = grouping.groups,
           .row_groups = static_cast<int>(ceil_div(params.n, kLeftLines)),
           .slices = static_cast<int>(ceil_div(params.k, kSliceColumns))};
  tiles.band_jobs = Divisor(tiles.row_groups);
  tiles.clusters = std::min(tiles.jobs(), gpu.sm_count * choice.blocks_per_sm);
  plan.shared = arrange_shared(params, gpu, choice, tiles, plan.variant.has_sender());
  return plan;
}

bool can_gate(const GemmParams& params) {
  return Variant{.kind = params.kind(), .grouped = true}.can_gate() && can_stage(params) &&
         params.n % kLeftLines == 0 && (params.b.group_size == 0 || params.b.group_size >= kSliceColumns);
}

int box_tokens(const DenseTiles& tiles) {
  // Few copies for a full tile, and few spare rows for the others.
  if (tiles.tile_tokens % 48 == 0) return 48;
  return tiles.tile_tokens / (tiles.tile_tokens > kLeftLines ? 4 : 2);
}

}  // namespace narrows::sm90
