// How a product is cut into tiles, and which block takes which. Plain arithmetic, for the host and the GPU.
#pragma once

#include <cstdint>

#include "core/fast_divmod.h"
#include "kernels/gemm/sm90/experts/groups.h"

namespace narrows::sm90 {

/// A tile is summed in slices of this many columns.
inline constexpr int kSliceColumns = 128;

/// One block's share of one tile.
struct Tile {
  int row = 0;  // It or `token` may lie past the edge, in the second block of a pair.
  int token = 0;
  int first_slice = 0;
  int last_slice = 0;  // Exclusive.
  /// For a group only.
  int tokens = 0;
  int expert = 0;
  bool shares_weights = false;
};

/// A cluster is `pair` blocks with neighbouring rows and the same tokens, or the other way round if pairs_tokens, times
/// `split` shares of K. Its tiles make one job, a group of rows by a group of tokens. Cluster c does the jobs c,
/// c + clusters, and so on. Jobs sweep the rows for one band of token groups at a time, so that those which run
/// together share most of their operands in L2.
struct DenseTiles {
  int tile_rows = 0;
  int tile_tokens = 0;
  int token_groups = 0;
  int row_groups = 0;
  int slices = 0;
  int pair = 1;
  bool pairs_tokens = false;
  int split = 1;
  int clusters = 1;
  /// The token groups in a band and in the last band, the jobs in a band, and `split` again.
  FastDivmod band{1};
  FastDivmod last_band{1};
  FastDivmod band_jobs{1};
  FastDivmod shares{1};

  [[nodiscard]] NARROWS_INLINE int cluster_size() const { return pair * split; }
  [[nodiscard]] NARROWS_INLINE int jobs() const { return token_groups * row_groups; }
  /// The most jobs that one cluster does.
  [[nodiscard]] int64_t rounds() const { return ceil_div(jobs(), clusters); }
  /// The share of K that a block sums. `pair` is 1 or 2.
  [[nodiscard]] NARROWS_INLINE int share(int rank) const { return rank >> (pair - 1); }

  /// A product by experts has bands of one group, and neither pairs nor a split.
  [[nodiscard]] NARROWS_INLINE int group_of(int job) const { return band_jobs.divide(job); }

  [[nodiscard]] NARROWS_INLINE Tile tile(int job, TokenGroup group) const {
    return {.row = (job - group_of(job) * row_groups) * tile_rows,
            .token = group.first,
            .last_slice = slices,
            .tokens = static_cast<int>(group.count),
            .expert = static_cast<int>(group.expert),
            .shares_weights = group.shares_weights != 0};
  }

  [[nodiscard]] NARROWS_INLINE Tile tile(int job, int rank) const {
    const int band_start = band_jobs.divide(job) * band.value();
    const FastDivmod own_band = band_start + band.value() <= token_groups ? band : last_band;
    const int within = job - band_start * row_groups;
    const int row_group = own_band.divide(within);
    const int token_group = band_start + within - row_group * own_band.value();
    const int second = rank & (pair - 1);
    return {(pairs_tokens ? row_group : row_group * pair + second) * tile_rows,
            (pairs_tokens ? token_group * pair + second : token_group) * tile_tokens,
            shares.divide(share(rank) * slices), shares.divide((share(rank) + 1) * slices)};
  }
};

}  // namespace narrows::sm90
