#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer {
namespace {

/// Every CTA of the scoring kernel reads the plan of the whole chunk, so a chunk must stay small.
constexpr int64_t kMaxChunkRows = 4096;
/// With more rows than this, a CTA of the scoring kernel takes longer over their lengths than a launch does.
constexpr int64_t kMaxRowsWithoutPlan = 512;
constexpr int64_t kViewWords = sizeof(RowView) / 4;

/// An upper bound on the keys that a row scores. The host does not know the lengths.
int64_t max_keys(const IndexerParams& params) {
  const IndexerKeys& keys = params.keys;
  const int64_t stored = keys.starts == nullptr ? keys.capacity(0) : smaller(keys.block_keys, kMaxKeys);
  return params.given_count == 0 ? stored : smaller(stored, params.given_count * params.candidate_size);
}

ScratchRow scratch_layout(int64_t row_keys, bool is_source, int64_t size) {
  const int64_t keys = round_up(larger<int64_t>(row_keys, 1), kTileKeys);
  const int64_t candidates = is_source ? keys / size : 0;
  ScratchRow row;
  row.group_max = keys;
  row.candidate_max = row.group_max + keys / kGroupKeys;
  row.end = round_up(row.candidate_max + (size == 1 || size == kGroupKeys ? 0 : candidates), kTileKeys);
  return row;
}

}  // namespace

ScoreMode choose_aligned_mode(const IndexerParams& params) {
  const bool shares_keys = params.given_count == 0 && params.rows >= 2 * params.lengths.queries.sequences;
  return shares_keys ? ScoreMode::kQueryTile : ScoreMode::kRow;
}

ChunkLayout chunk_layout(const IndexerParams& params, ScoreMode mode) {
  ChunkLayout layout{.mode = mode,
                     .scratch = scratch_layout(max_keys(params), params.num_candidates > 0, params.candidate_size)};
  layout.reads_keys_once = params.rows <= params.lengths.queries.sequences;
  layout.writes_plan = params.given_count > 0 || (params.plan == nullptr && params.rows > kMaxRowsWithoutPlan);
  const auto fitting = clamped<int64_t>(kScratchBytes / (layout.scratch.end * 4), 1, kMaxChunkRows);
  const int64_t multiple = fitting < kMaxTileRows ? 1 : kMaxTileRows;
  const int64_t chunks = ceil_div(params.rows, fitting / multiple * multiple);
  layout.chunk_rows = smaller(round_up(ceil_div(params.rows, chunks), multiple), params.rows);
  layout.plan_offset = layout.chunk_rows * layout.scratch.end;
  layout.candidates_offset = layout.plan_offset + (layout.writes_plan ? params.rows * kViewWords : 0);
  layout.words = layout.candidates_offset + params.rows * params.given_count;
  return layout;
}

int64_t max_scratch_bytes(int64_t rows, int64_t keys) {
  const int64_t row_bytes = 4 * scratch_layout(keys, true, 2).end;
  const int64_t chunk_bytes = smaller(smaller(rows, kMaxChunkRows) * row_bytes, larger(kScratchBytes, row_bytes));
  return chunk_bytes + 4 * rows * (kViewWords + kMaxCandidates);
}

std::string_view misalignment(const DeviceCall& /*call*/, const IndexerParams& params) {
  const IndexerKeys& keys = params.keys;
  if (!is_aligned(params.q, 16) || !is_aligned(keys.codes, 16) || keys.block_stride % 16 != 0) {
    return "q and every page of k must start at a multiple of 16 bytes";
  }
  const bool scales = is_aligned(params.q_scale, 4) && is_aligned(keys.scale, 4) && keys.scale_block_stride % 4 == 0;
  return is_mx(params.type) && !scales ? "q_scale and every page of k_scale must start at a multiple of 4 bytes" : "";
}

int topk_cluster_size(const IndexerChunk& chunk, const cuda::DeviceProps& gpu) {
  if (chunk.params.num_candidates > 0 && chunk.params.candidate_size != kGroupKeys) return 1;
  // Two CTAs gain less than their exchanges cost.
  const int sms_per_task = gpu.sm_count / chunk.tasks();
  if (sms_per_task < 4) return 1;
  return sms_per_task < 8 ? 4 : 8;
}

int TopKCapacity::list_length(int64_t k) { return static_cast<int>(round_up(k + k / 4 + 256, kGroupKeys)); }

TopKCapacity TopKCapacity::for_k(int64_t k, const cuda::DeviceProps& gpu) {
  const int words = (gpu.shared_bytes - kStaticBytes) / 4;
  const int groups = 3 * list_length(k) <= words ? list_length(k) : 0;
  const int fitting = (words - groups) / 2 / kGroupKeys * kGroupKeys;
  return {smaller(static_cast<int>(round_up(2 * k + 256, kGroupKeys)), fitting), groups};
}

}  // namespace narrows::indexer
