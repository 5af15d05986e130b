#include "kernels/gemm/cuda/tile_scheduler.h"

#include <algorithm>

namespace narrows::gemm {
namespace {

/// The tokens in a swizzle group: about as many as the channels that one wave covers beside them.
constexpr int kSwizzleTokens = 2048;
/// Stream-K's runs are at least this fraction of a tile. One CTA adds all the others' accumulators.
constexpr int kMaxStreamKRuns = 12;

int count(int64_t size, int64_t step) { return static_cast<int>(ceil_div(size, step)); }

}  // namespace

TileScheduler schedule_dense(TileScheduler scheduler, const GemmSizes& sizes, int ctas, bool stream_k) {
  const int along_tokens = scheduler.multicast_weights ? scheduler.multicast : 1;
  scheduler.token_tiles = count(sizes.m, int64_t{scheduler.tile_tokens} * along_tokens);
  scheduler.channel_tiles = count(sizes.n, int64_t{scheduler.tile_channels} * scheduler.multicast / along_tokens);
  scheduler.k_blocks = count(sizes.k, kBlockK);
  const int swizzle = std::min(kSwizzleTokens / scheduler.tile_tokens / along_tokens, scheduler.token_tiles);
  scheduler.swizzle = FastDivmod(swizzle);
  scheduler.last_swizzle = FastDivmod((scheduler.token_tiles - 1) % swizzle + 1);
  scheduler.swizzle_work_tiles = FastDivmod(swizzle * scheduler.channel_tiles);
  scheduler.k_partitions = FastDivmod(scheduler.split_k);
  // The split-K reduction overwrites the stages, so such a cluster is not persistent. Otherwise, launch the fewest
  // clusters that need no extra wave, which leaves each the most bandwidth and power.
  const int waves = scheduler.split_k > 1 ? 1 : count(scheduler.work_tiles(), ctas / scheduler.multicast);
  scheduler.clusters = count(scheduler.work_tiles(), waves);
  if (stream_k) {
    const int64_t k_blocks = int64_t{scheduler.work_tiles()} * scheduler.k_blocks;
    scheduler.stream_k = std::max(count(k_blocks, ctas), count(scheduler.k_blocks, kMaxStreamKRuns));
    scheduler.clusters = count(k_blocks, scheduler.stream_k);
    scheduler.tile_k_blocks = FastDivmod(scheduler.k_blocks);
    scheduler.run_k_blocks = FastDivmod(scheduler.stream_k);
  }
  return scheduler;
}

bool stream_k_can_count(int tile_channels, int tile_tokens, const GemmSizes& sizes) {
  return ceil_div(sizes.m, tile_tokens) * ceil_div(sizes.n, tile_channels) < INT32_MAX / 2 / ceil_div(sizes.k, kBlockK);
}

TileScheduler schedule_grouped(int tile_channels, const ExpertTiling& tiling, const GemmSizes& sizes, int ctas) {
  TileScheduler scheduler = {.tile_channels = tile_channels,
                             .tile_tokens = tiling.capacity,
                             .token_tiles = tiling.tiles,
                             .channel_tiles = count(sizes.n, tile_channels),
                             .k_blocks = count(sizes.k, kBlockK)};
  scheduler.swizzle_work_tiles = FastDivmod(scheduler.channel_tiles);
  scheduler.clusters = std::min(scheduler.work_tiles(), ctas);
  return scheduler;
}

ExpertTiling with_bounds(ExpertTiling tiling, int64_t tokens, int64_t experts) {
  const int64_t used = std::min(experts, tokens);
  tiling.tiles = static_cast<int>(used + (tokens - used) / tiling.capacity);
  tiling.tokens = static_cast<int>(tokens + used * (kTokenAlignment - 1));
  return tiling;
}

}  // namespace narrows::gemm
