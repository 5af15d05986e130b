// How a GPU call is cut into chunks of rows, a chunk's scratch memory, and the kernels that run on any GPU.
//
// A chunk takes two kernels. The scoring kernel writes each row's scores, and the maximum of each group of 8 keys. The
// top-k kernel selects the best groups by their maxima, and then the best keys from those groups alone.
#pragma once

#include <cstdint>
#include <string_view>

#include "cuda/device_props.h"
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
inline constexpr int kMaxTileRows = 8;

/// The offsets of a row's arrays in its scratch memory, in floats. The scores come first. All are multiples of 8.
struct ScratchRow {
  int64_t group_max = 0;      // The maximum of each group of 8 scores.
  int64_t candidate_max = 0;  // In a source call: the maximum of each candidate.
  int64_t end = 0;
};

struct ChunkLayout {
  ScoreMode mode = ScoreMode::kRow;
  bool reads_keys_once = false;  // Then keys are loaded with the evict-first hint.
  /// Whether a kernel first writes each row's view, instead of every CTA working it out from the lengths.
  bool writes_plan = false;
  int64_t chunk_rows = 0;
  ScratchRow scratch;

  /// The scratch memory has a chunk's rows, the plan and a consumer call's sorted candidates. Offsets count words.
  int64_t plan_offset = 0;
  int64_t candidates_offset = 0;
  int64_t words = 0;
};

/// Query tiles if sequences have two rows or more on average. The rows of a consumer call have different keys, and
/// cannot form tiles.
ScoreMode choose_aligned_mode(const IndexerParams& params);

ChunkLayout chunk_layout(const IndexerParams& params, ScoreMode mode);

/// An upper bound on the scratch memory of a call, whatever its options.
int64_t max_scratch_bytes(int64_t rows, int64_t keys);

/// Why the first two modes cannot serve a call, or an empty view.
std::string_view misalignment(const DeviceCall& call, const IndexerParams& params);

/// The capacity of BlockTopK's buffers in shared memory. A survivor takes a score and an index.
struct TopKCapacity {
  /// At least what the top-k kernel has besides.
  static constexpr int kStaticBytes = 14 * 1024;

  int survivors;
  int groups;  // With 0, the group maxima are not used.

  /// How many scores or groups usually reach a threshold for the best k.
  static int list_length(int64_t k);
  static TopKCapacity for_k(int64_t k, const cuda::DeviceProps& gpu);

  [[nodiscard]] int bytes() const { return 4 * (2 * survivors + groups); }
};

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

  /// A top-k task is a row's keys or, in a source call, its candidates.
  [[nodiscard]] int tasks() const { return rows * (params.num_candidates > 0 ? 2 : 1); }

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

/// How many CTAs of Hopper's top-k kernel share a task: 8 or 4, or 1 if that kernel does not serve the chunk.
int topk_cluster_size(const IndexerChunk& chunk, const cuda::DeviceProps& gpu);

using ChunkKernel = void (*)(const DeviceCall& call, const IndexerChunk& chunk);

/// Runs a call. `score` writes the scores and group maxima of a chunk's rows to its scratch memory, and `select` does
/// what select_topk does.
void run_chunks(const DeviceCall& call, const IndexerParams& params, ScoreMode mode, ChunkKernel score,
                ChunkKernel select);

/// Before a consumer call's first chunk. Writes IndexerChunk::candidates, and the plan that goes with it.
void sort_candidates(const DeviceCall& call, const IndexerParams& params, int32_t* candidates, RowView* plan);

/// After a chunk's scoring kernel. Writes each row's indices, scores and candidates in ascending order of index.
void select_topk(const DeviceCall& call, const IndexerChunk& chunk);

/// After the last chunk. Sorts each row's indices and scores by descending score.
void sort_by_score(const DeviceCall& call, const IndexerParams& params);

}  // namespace narrows::indexer
