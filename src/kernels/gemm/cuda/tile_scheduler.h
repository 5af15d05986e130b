// The persistent tile scheduler: which CTA computes which output tile. Plain arithmetic, for the host and the GPU.
//
// An output tile spans tokens (M) and output channels (N, the rows of the weight), whichever of them is operand A.
#pragma once

#include <cstdint>

#include "core/fast_divmod.h"
#include "kernels/gemm/cuda/expert_tiles.h"

namespace narrows::gemm {

/// The columns of K in one pipeline stage, a K block.
inline constexpr int kBlockK = 128;

/// What one CTA computes of one output tile.
struct Tile {
  int channel = 0;  // It or `token` may be out of bounds, in the second CTA of a multicast cluster.
  int token = 0;
  /// In K blocks. With split-K or stream-K, this may be a part of K.
  int k_begin = 0;
  int k_end = 0;
  /// For a grouped GEMM only.
  int tokens = 0;
  int expert = 0;
  bool shares_weights = false;
};

/// A cluster has multicast × split_k CTAs. Its work tile is `multicast` neighbouring output tiles, and cluster c takes
/// the work tiles c, c + clusters, and so on. Work tiles are swizzled: they sweep all channels for one swizzle group of
/// token tiles at a time, so that a wave shares most of its operands in L2. In Hopper's grouped GEMM, a CTA claims
/// each work tile after its first from a counter.
///
/// With stream-K (Osama et al., 2023), the work tiles' K blocks form one sequence, and each CTA takes an equal run of
/// it, which may start and end inside tiles. It takes its work tiles last to first.
struct TileScheduler {
  int tile_channels = 0;
  int tile_tokens = 0;
  /// Work tiles along each dimension.
  int token_tiles = 0;
  int channel_tiles = 0;
  int k_blocks = 0;
  /// 1 or 2.
  int multicast = 1;
  /// Whether the two CTAs of a multicast differ in their tokens, and so share the weights.
  bool multicast_weights = false;
  int split_k = 1;
  int clusters = 1;
  /// The K blocks in one CTA's run, or 0 without stream-K.
  int stream_k = 0;
  /// The token tiles in a swizzle group and in the last one, the work tiles in a swizzle group, split_k again, and
  /// k_blocks and stream_k for stream-K.
  FastDivmod swizzle{1};
  FastDivmod last_swizzle{1};
  FastDivmod swizzle_work_tiles{1};
  FastDivmod k_partitions{1};
  FastDivmod tile_k_blocks{1};
  FastDivmod run_k_blocks{1};

  [[nodiscard]] NARROWS_INLINE int cluster_size() const { return multicast * split_k; }
  [[nodiscard]] NARROWS_INLINE int work_tiles() const { return token_tiles * channel_tiles; }
  [[nodiscard]] int64_t waves() const { return ceil_div(work_tiles(), clusters); }
  /// Of the CTA with the most work.
  [[nodiscard]] int64_t cta_k_blocks() const { return stream_k > 0 ? stream_k : waves() * ceil_div(k_blocks, split_k); }
  /// Of the CTA with this rank in its cluster.
  [[nodiscard]] NARROWS_INLINE int k_partition(int rank) const { return rank >> (multicast - 1); }

  /// An index into the list of a grouped GEMM, which has no swizzle, multicast or split-K.
  [[nodiscard]] NARROWS_INLINE int expert_tile_of(int work) const { return swizzle_work_tiles.divide(work); }

  [[nodiscard]] NARROWS_INLINE Tile tile(int work, ExpertTile listed) const {
    return {.channel = (work - expert_tile_of(work) * channel_tiles) * tile_channels,
            .token = listed.first,
            .k_end = k_blocks,
            .tokens = static_cast<int>(listed.count),
            .expert = static_cast<int>(listed.expert),
            .shares_weights = listed.shares_weights != 0};
  }

  [[nodiscard]] NARROWS_INLINE Tile tile(int work, int rank) const {
    const int first_token_tile = swizzle_work_tiles.divide(work) * swizzle.value();
    const FastDivmod own_swizzle = first_token_tile + swizzle.value() <= token_tiles ? swizzle : last_swizzle;
    const int within = work - first_token_tile * channel_tiles;
    const int channel_tile = own_swizzle.divide(within);
    const int token_tile = first_token_tile + within - channel_tile * own_swizzle.value();
    const int second = rank & (multicast - 1);
    return {(multicast_weights ? channel_tile : channel_tile * multicast + second) * tile_channels,
            (multicast_weights ? token_tile * multicast + second : token_tile) * tile_tokens,
            k_partitions.divide(k_partition(rank) * k_blocks), k_partitions.divide((k_partition(rank) + 1) * k_blocks)};
  }

  /// Calls body(tile) for each tile of one CTA of a dense GEMM. kMayStreamK may be false if stream_k is 0.
  template <bool kMayStreamK, class Body>
  NARROWS_INLINE void for_each_tile(int cluster, int rank, Body body) const {
    const bool streams = kMayStreamK && stream_k > 0;
    const int run_end = (cluster + 1) * stream_k;
    int work = streams ? smaller(tile_k_blocks.divide(run_end - 1), work_tiles() - 1) : cluster;
    for (; work < work_tiles(); work += streams ? -1 : clusters) {
      const int end = run_end - work * k_blocks;
      if (streams && end - stream_k >= k_blocks) break;
      Tile part = tile(work, rank);
      if (streams) part.k_begin = larger(end - stream_k, 0), part.k_end = smaller(end, k_blocks);
      body(part);
    }
  }

  /// The same order for CTAs without clusters, one tile at a time: the work tile of number `index`, or -1 after the
  /// last.
  [[nodiscard]] NARROWS_INLINE int work_of(int cta, int index) const {
    if (stream_k == 0) return index * clusters < work_tiles() - cta ? cta + index * clusters : -1;
    const int work = smaller(tile_k_blocks.divide((cta + 1) * stream_k - 1), work_tiles() - 1) - index;
    return (work + 1) * k_blocks > cta * stream_k ? work : -1;
  }

  [[nodiscard]] NARROWS_INLINE Tile part_of(int work, int cta) const {
    Tile part = tile(work, 0);
    const int end = (cta + 1) * stream_k - work * k_blocks;
    if (stream_k > 0) part.k_begin = larger(end - stream_k, 0), part.k_end = smaller(end, k_blocks);
    return part;
  }

  /// With stream-K: how many CTAs computed the tile's earlier K blocks. They directly precede this one.
  [[nodiscard]] NARROWS_INLINE int ctas_before(const Tile& tile) const {
    return run_k_blocks.divide(tile.k_begin + stream_k - 1);
  }
};

struct GemmSizes {
  int64_t m;
  int64_t n;
  int64_t k;
};

/// Completes a scheduler that has its tile, multicast and split-K, for a GPU that holds `ctas` CTAs at once.
TileScheduler schedule_dense(TileScheduler scheduler, const GemmSizes& sizes, int ctas, bool stream_k);
/// Stream-K counts the whole GEMM's K blocks in an int.
bool stream_k_can_count(int tile_channels, int tile_tokens, const GemmSizes& sizes);

TileScheduler schedule_grouped(int tile_channels, const ExpertTiling& tiling, const GemmSizes& sizes, int ctas);
/// `tiling` with its bounds for `tokens` tokens, however they are routed.
ExpertTiling with_bounds(ExpertTiling tiling, int64_t tokens, int64_t experts);

}  // namespace narrows::gemm
