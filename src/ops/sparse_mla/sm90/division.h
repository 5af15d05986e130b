// How the Hopper kernels divide a call among blocks. Plain C++, so that it is tested without a GPU.
#pragma once

#include <array>
#include <cstdint>

#include "core/fast_divmod.h"
#include "cuda/runtime.h"
#include "ops/sparse_mla/params.h"

namespace narrows::mla_sm90 {

/// A tile is 64 terms of one source. In shared memory it has a swizzled box for every 64 dimensions.
inline constexpr int kTileTerms = 64;
inline constexpr int kBoxDims = 64;
inline constexpr int kBoxRowBytes = 2 * kBoxDims;
inline constexpr int kBoxBytes = kTileTerms * kBoxRowBytes;
inline constexpr int kValueBoxes = kMlaValueDims / kBoxDims;

/// The heads that a block can serve at once. The last has the wide kernel, and the others have the narrow one.
inline constexpr int kWideHeads = 64;
inline constexpr std::array kGroupSizes{8, 16, 32, kWideHeads};

/// The tiles that can be under way in a block, from the scout to the summers.
inline constexpr int kNotes = 8;

/// Shared memory holds the notes and barriers, then the queries, and then the stages.
inline constexpr int kControlBytes = 11 * 1024;

/// A stage holds a tile, and ends with its softmax weights, [heads, terms].
struct SharedLayout {
  int first_stage = 0;
  int stage_bytes = 0;
  int stages = 0;

  [[nodiscard]] NARROWS_INLINE int end() const { return first_stage + stages * stage_bytes; }
};

/// How many tiles a row has in each source.
struct RowTiles {
  int kv;
  int all;

  [[nodiscard]] NARROWS_INLINE static RowTiles of(const SparseMlaParams& params, const MlaRowView& seen) {
    const auto tiles_of = [](uint32_t terms) { return static_cast<int>((terms + kTileTerms - 1) / kTileTerms); };
    const int kv = tiles_of(params.kv.terms(seen.kv));
    return {kv, kv + tiles_of(params.compressed.terms(seen.compressed))};
  }
};

/// A row of n splits gives every n-th tile to each. A job is one split of a row, for one group of its heads.
///
/// The blocks take the jobs of a lap in turn. One lap has `lap_splits` for every row, and serves rows of the length
/// that the host expects. A row that turns out much longer also takes part in further laps, which start at other
/// blocks.
struct Division {
  /// The tiles of a job, past which its row takes another lap if there is one.
  static constexpr int kLongJob = 16;

  int group_size = 0;
  /// Blocks 2i and 2i + 1 are a cluster. They take the two groups of a row, and share the decoding of its records.
  bool paired = false;
  FastDivmod groups;
  FastDivmod lap_splits;
  int lap_jobs = 0;
  int laps = 1;
  int blocks = 0;
  int lap_shift = 0;  // From the first block of a lap to that of the next.
  SharedLayout shared;
  /// The notes that may be in use at once. Few keep prefetched records from crowding each other out of L2.
  int lookahead = 0;
  bool prefetch_records = false;

  [[nodiscard]] NARROWS_INLINE int most_splits() const { return laps * lap_splits.value(); }

  [[nodiscard]] NARROWS_INLINE int splits_of(int tiles) const {
    if (tiles <= 1) return 1;
    const int laps_taken = smaller(lap_splits.divide(tiles - 1) / kLongJob + 1, laps);
    return smaller(laps_taken * lap_splits.value(), tiles);
  }

  /// A block's jobs are this one and every blocks-th after it, below lap_jobs.
  [[nodiscard]] NARROWS_INLINE int first_job(int block, int lap) const {
    const int job = block - lap * lap_shift;
    return job < 0 ? job + blocks : job;
  }
};

Division divide(const SparseMlaParams& params, const cuda::DeviceProps& gpu, int group_size, int lap_splits);

/// The division that a cost model expects to be the fastest. With batch_invariant, the heads alone decide.
Division choose_division(const SparseMlaParams& params, const cuda::DeviceProps& gpu);

}  // namespace narrows::mla_sm90
