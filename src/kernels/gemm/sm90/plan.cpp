#include "kernels/gemm/sm90/plan.h"

#include <algorithm>

namespace narrows::sm90 {
namespace {

constexpr int kMaxStages = 24;
/// The tokens in a band of DenseTiles: about as many as the rows that run beside them.
constexpr int kBandTokens = 2048;
constexpr int kMaxClusterSize = 8;
/// What the driver keeps of an SM's shared memory for each block.
constexpr int kReservedBytes = 1024;
/// Left over beside two blocks or those of a split, for a block of the kernel that quantizes their input.
constexpr int kNeighbourBytes = 2048;

int count(int64_t size, int64_t step) { return static_cast<int>(ceil_div(size, step)); }

int scale_bytes(const GemmParams& params, int tokens) {
  if (params.b.block_scaled) return (tokens + kMaxRuns) * 4;
  if (params.b.group_scales == GroupScales::kNone) return 0;
  return count(kSliceColumns, params.b.group_size) * kLeftLines *
         (params.b.group_scales == GroupScales::kFloat ? 4 : 1);
}

DenseTiles cut(const GemmParams& params, const cuda::DeviceProps& gpu, const Variant& variant, const Choice& choice) {
  const int token_pair = variant.tokens_left ? choice.pair : 1;
  DenseTiles tiles{.tile_rows = variant.rows(),
                   .tile_tokens = variant.tokens(),
                   .token_groups = count(params.m, int64_t{variant.tokens()} * token_pair),
                   .row_groups = count(params.n, int64_t{variant.rows()} * choice.pair / token_pair),
                   .slices = count(params.k, kSliceColumns),
                   .pair = choice.pair,
                   .pairs_tokens = variant.tokens_left,
                   .split = choice.split};
  const int band = std::min(kBandTokens / variant.tokens() / token_pair, tiles.token_groups);
  tiles.band = FastDivmod(band);
  tiles.last_band = FastDivmod((tiles.token_groups - 1) % band + 1);
  tiles.band_jobs = FastDivmod(band * tiles.row_groups);
  tiles.shares = FastDivmod(tiles.split);
  // A split reuses the stages for its partial sums, so its cluster does one job. Otherwise the fewest clusters that
  // need no more rounds leave the most bandwidth and power to each.
  const int rounds = choice.split > 1 ? 1 : count(tiles.jobs(), gpu.sm_count * choice.blocks_per_sm / choice.pair);
  tiles.clusters = count(tiles.jobs(), rounds);
  return tiles;
}

int shared_budget(const cuda::DeviceProps& gpu, const Choice& choice) {
  if (choice.blocks_per_sm == 1) return gpu.shared_bytes - (choice.split > 1 ? kNeighbourBytes : 0);
  return (gpu.shared_bytes - kReservedBytes - kNeighbourBytes) / 2;
}

/// Turns the choice's bytes of the whole GPU into those of a block.
void plan_overlap(const GemmParams& params, const Choice& choice, Plan& plan) {
  const DenseTiles& tiles = plan.tiles;
  // Blocks with other tokens read the same weights.
  const int64_t readers =
      ceil_div(int64_t{tiles.clusters} * tiles.cluster_size(), ceil_div(params.m, tiles.tile_tokens));
  plan.paced_bytes = count(choice.paced_bytes, readers);
  if (!choice.release_lead) return;
  const int64_t slice_bytes = readers * tiles.tile_rows * kSliceColumns / codes_per_byte(params.b.type);
  const int64_t slices = tiles.rounds() * (tiles.slices / tiles.split) - *choice.release_lead / slice_bytes;
  plan.release_after = static_cast<int>(std::clamp<int64_t>(slices, 1, INT32_MAX));
}

}  // namespace

bool can_stage(const GemmParams& params) {
  return params.out_dtype != DType::kFloat32 && params.n % 8 == 0 && is_aligned(params.out, 16) &&
         (params.a_zero_point == nullptr || params.k <= kMaxInt8Depth / 2);
}

bool allows_tokens_left(const GemmParams& params) { return can_stage(params) && !params.b.has_block_scales_by_row(); }

SharedLayout arrange_shared(const GemmParams& params, const cuda::DeviceProps& gpu, const Choice& choice,
                            const DenseTiles& tiles, bool has_sender) {
  SharedLayout shared;
  shared.stage_bytes = (tiles.tile_rows / codes_per_byte(params.b.type) + tiles.tile_tokens) * kSliceColumns;
  shared.scale_bytes = scale_bytes(params, tiles.tile_tokens);
  const bool staged = can_stage(params);
  const int box_step = choice.tokens_left ? kPieceLines / kChunkLines : 1;
  shared.staging_chunks = staged ? count(choice.width / kChunkLines, box_step) * box_step : 0;
  const int result_bytes = staged ? 2 * shared.staging_chunks * kChunkBytes : kConsumerWarps * kPatchBytes;
  int staging_bytes = result_bytes;
  if (choice.split > 1) {
    staging_bytes = 0;  // After its one tile, the stages take the other blocks' sums and then the results.
  } else if (staged && has_sender) {
    staging_bytes = std::max(count_pieces(choice.width) - shared.stage_bytes / kPieceBytes, 0) * kPieceBytes;
  }
  const int factor_bytes = (3 * tiles.tile_rows + tiles.tile_tokens) * 4;
  constexpr int kBarrierPairBytes = 16;
  const int room = shared_budget(gpu, choice) - staging_bytes - factor_bytes - 2 * kBarrierPairBytes;
  const int64_t useful = tiles.rounds() * ceil_div(tiles.slices, tiles.split);
  shared.stages = std::min(room / (shared.stage_bytes + shared.scale_bytes + kBarrierPairBytes),
                           static_cast<int>(std::clamp<int64_t>(useful, 2, kMaxStages)));
  const int ring_bytes = shared.stages * shared.stage_bytes;
  shared.staging = choice.split > 1 ? (choice.split - 1) * shared_sum_bytes(choice.width) : ring_bytes;
  shared.scales = std::max(ring_bytes, shared.staging + (choice.split > 1 ? result_bytes : staging_bytes));
  shared.factors = shared.scales + shared.stages * shared.scale_bytes;
  shared.barriers = shared.factors + factor_bytes;
  shared.end = shared.barriers + (shared.stages + 2) * kBarrierPairBytes;
  return shared;
}

std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const Choice& choice) {
  const Variant variant = {params.kind(), choice.width, choice.tokens_left};
  if (!variant.is_compiled() || (choice.blocks_per_sm > 1 && !variant.is_light()) ||
      (choice.tokens_left && !allows_tokens_left(params)) || (choice.split > 1 && !variant.can_split()) ||
      choice.pair * choice.split > kMaxClusterSize || choice.split > count(params.k, kSliceColumns)) {
    return std::nullopt;
  }
  Plan plan;
  plan.variant = variant;
  plan.tiles = cut(params, gpu, variant, choice);
  plan.shared = arrange_shared(params, gpu, choice, plan.tiles, variant.has_sender());
  plan_overlap(params, choice, plan);
  // A consumer holds one stage while it waits for the next.
  if (plan.shared.stages < 2 || plan.shared.end > shared_budget(gpu, choice)) return std::nullopt;
  return plan;
}

}  // namespace narrows::sm90
