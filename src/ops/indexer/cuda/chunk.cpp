#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer {
namespace {

/// Every CTA of the scoring kernel reads the plan of the whole chunk, so a chunk must stay small.
constexpr int64_t kMaxChunkRows = 4096;

/// An upper bound on the keys that a row scores. The host does not know the lengths.
int64_t max_keys(const IndexerParams& params) {
  const IndexerKeys& keys = params.keys;
  const int64_t stored = keys.starts == nullptr ? keys.capacity(0) : smaller(keys.block_keys, kMaxKeys);
  return params.given_count == 0 ? stored : smaller(stored, params.given_count * params.candidate_size);
}

ScratchRow scratch_layout(const IndexerParams& params) {
  const int64_t keys = round_up(larger<int64_t>(max_keys(params), 1), kTileKeys);
  const int64_t size = params.candidate_size;
  const int64_t candidates = params.num_candidates > 0 ? keys / size : 0;
  ScratchRow row;
  row.group_max = keys;
  row.candidate_max = row.group_max + keys / kGroupKeys;
  row.end = round_up(row.candidate_max + (size == 1 || size == kGroupKeys ? 0 : candidates), kTileKeys);
  return row;
}

}  // namespace

ScoreMode choose_aligned_mode(const IndexerParams& params) {
  return params.given_count == 0 && params.rows >= 2 * params.sequences ? ScoreMode::kQueryTile : ScoreMode::kRow;
}

ChunkLayout chunk_layout(const IndexerParams& params, ScoreMode mode) {
  ChunkLayout layout{.mode = mode, .scratch = scratch_layout(params)};
  layout.reads_keys_once = params.rows <= params.sequences;
  constexpr int64_t kMaxTileRows = kQueryTileColumns / 32;
  const auto fitting = clamped<int64_t>(kScratchBytes / (layout.scratch.end * 4), 1, kMaxChunkRows);
  const int64_t multiple = fitting < kMaxTileRows ? 1 : kMaxTileRows;
  const int64_t chunks = ceil_div(params.rows, fitting / multiple * multiple);
  layout.chunk_rows = smaller(round_up(ceil_div(params.rows, chunks), multiple), params.rows);
  return layout;
}

}  // namespace narrows::indexer
