// How a GPU call is cut into chunks of rows, a chunk's scratch memory, and the kernels that run on any GPU.
//
// A chunk takes two kernels. The scoring kernel writes each row's scores, and the maximum of each group of 8 keys. The
// top-k kernel selects the best groups by their maxima, and then the best keys from those groups alone.
#pragma once

#include <cstdint>

#include "ops/indexer/params.h"
#include "runtime/device_call.h"

namespace narrows::indexer {

/// The keys of a group, which share one maximum.
inline constexpr int kGroupKeys = 8;
/// A key tile: the keys that a CTA of the scoring kernel handles in one iteration, one for each thread.
inline constexpr int kTileKeys = 128;
inline constexpr int64_t kScratchBytes = int64_t{384} << 20;

/// A CTA scores a query tile, which is consecutive rows of one sequence that reuse each key, or a single row. The first
/// two modes load codes 16 bytes at a time, and MX scales 4 bytes at a time.
enum class ScoreMode : uint8_t { kQueryTile, kRow, kUnalignedRow };

/// A query tile's rows times their heads: the N of the scoring GEMM.
inline constexpr int kQueryTileColumns = 256;

/// The offsets of a row's arrays in its scratch memory, in floats. The scores come first. All are multiples of 8.
struct ScratchRow {
  int64_t group_max = 0;      // The maximum of each group of 8 scores.
  int64_t candidate_max = 0;  // In a source call: the maximum of each candidate.
  int64_t end = 0;
};

struct ChunkLayout {
  ScoreMode mode = ScoreMode::kRow;
  bool reads_keys_once = false;  // Then keys are loaded with the evict-first hint.
  int64_t chunk_rows = 0;
  ScratchRow scratch;
};

/// Query tiles if sequences have two rows or more on average. The rows of a consumer call have different keys, and
/// cannot form tiles.
ScoreMode choose_aligned_mode(const IndexerParams& params);

ChunkLayout chunk_layout(const IndexerParams& params, ScoreMode mode);

/// What the kernels of one chunk receive.
struct IndexerChunk {
  /// In a consumer call, the kernels number the keys of a row's candidates consecutively, and `params.plan` counts only
  /// those keys.
  IndexerParams params;
  ChunkLayout layout;
  /// In a consumer call: the valid candidates in ascending order, as [rows, given_count]. Otherwise null.
  const int32_t* candidates = nullptr;
  int candidate_shift = 0;  // log2 of candidate_size.
  int last_block = 0;       // The largest valid page number.

  int64_t first_row = 0;
  int rows = 0;
  float* scratch = nullptr;

  /// For these two, `row` counts from the chunk's first.
  [[nodiscard]] NARROWS_INLINE float* scratch_of(int row) const { return scratch + row * layout.scratch.end; }
  [[nodiscard]] NARROWS_INLINE const int32_t* candidates_of(int row) const {
    return candidates == nullptr ? nullptr : candidates + (first_row + row) * params.given_count;
  }

  /// Maps a consumer call's consecutive key number, which lies in `candidate`, to the key's index in its sequence.
  [[nodiscard]] NARROWS_INLINE int key_in_candidate(int candidate, int key) const {
    return candidate << candidate_shift | (key & ((1 << candidate_shift) - 1));
  }
};

/// Before a consumer call's first chunk. Writes IndexerChunk::candidates, and the plan that goes with it.
void sort_candidates(const DeviceCall& call, const IndexerParams& params, int32_t* candidates, RowView* plan);

/// After a chunk's scoring kernel. Writes each row's indices, scores and candidates in ascending order of index.
void select_topk(const DeviceCall& call, const IndexerChunk& chunk);

/// After the last chunk. Sorts each row's indices and scores by descending score.
void sort_by_score(const DeviceCall& call, const IndexerParams& params);

}  // namespace narrows::indexer
