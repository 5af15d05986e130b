// What the tests of both families' GEMM plans share.
#pragma once

#include <random>
#include <vector>

#include "kernels/gemm/cuda/format_traits.h"

namespace narrows::test {

/// With the smallest groups that the format has, which take the most shared memory.
inline GemmParams make_gemm(WeightFormat format, int64_t m, int64_t n, int64_t k) {
  const FormatDescriptor& row = describe(format);
  GemmParams params;
  params.m = m;
  params.n = n;
  params.k = k;
  params.out_dtype = DType::kBFloat16;
  params.b.format = format;
  params.b.block_scaled = row.block_columns != 0;
  params.b.scale_row_shift = params.b.block_scaled ? 7 : 0;
  params.a_is_float = row.weight_type && !row.activation_type;
  params.b.group_scale_type = row.group_scale_type;
  params.b.has_zero_points = row.group_scale_type == ScaleType::kFloat16;
  if (row.group_scale_type != ScaleType::kNone)
    params.b.group_size = row.group_scale_type == ScaleType::kE4M3 ? 16 : 32;
  return params;
}

/// Spread evenly over the orders of magnitude from 1 to 2^bits.
inline int64_t draw_size(std::mt19937& random, int bits) {
  const int64_t limit = int64_t{1} << std::uniform_int_distribution(0, bits)(random);
  return std::uniform_int_distribution<int64_t>(1, limit)(random);
}

inline bool covers_each_k_block_once(const GemmParams& params, const gemm::TileScheduler& scheduler) {
  const int64_t channel_tiles = ceil_div(params.n, scheduler.tile_channels);
  std::vector<int> next_k(channel_tiles * ceil_div(params.m, scheduler.tile_tokens));
  std::vector<int> parts(next_k.size());
  bool is_sound = true;
  for (int cta = 0; cta < scheduler.clusters * scheduler.cluster_size(); ++cta) {
    bool is_first = true;
    scheduler.for_each_tile<true>(
        cta / scheduler.cluster_size(), cta % scheduler.cluster_size(), [&](const gemm::Tile& tile) {
          if (tile.channel >= params.n || tile.token >= params.m) return;
          const int64_t index =
              tile.token / scheduler.tile_tokens * channel_tiles + tile.channel / scheduler.tile_channels;
          is_sound &= tile.k_begin == next_k.at(index) && tile.k_end > tile.k_begin;
          // A CTA has one slot of the stream-K workspace, and fills it before it waits for any other.
          if (scheduler.stream_k > 0) {
            is_sound &=
                scheduler.ctas_before(tile) == parts.at(index) && (is_first || tile.k_end == scheduler.k_blocks);
          }
          next_k.at(index) = tile.k_end;
          ++parts.at(index);
          is_first = false;
        });
  }
  return is_sound && next_k == std::vector<int>(next_k.size(), static_cast<int>(ceil_div(params.k, gemm::kBlockK)));
}

}  // namespace narrows::test
