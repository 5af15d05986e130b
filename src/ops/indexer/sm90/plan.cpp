#include "ops/indexer/sm90/plan.h"

namespace narrows::sm90 {
namespace {

/// Every block of the scoring kernel reads the plan of the whole chunk.
constexpr int64_t kMaxChunkRows = 4096;

/// The most keys that a row can score. The host does not know the lengths.
int64_t most_keys(const IndexerParams& params) {
  const IndexerKeys& keys = params.keys;
  const int64_t stored = keys.starts == nullptr ? keys.capacity(0) : smaller(keys.block_keys, kMaxKeys);
  return params.given_count == 0 ? stored : smaller(stored, params.given_count * params.candidate_size);
}

ScratchRow lay_out_scratch(const IndexerParams& params) {
  const int64_t keys = round_up(larger<int64_t>(most_keys(params), 1), kStepKeys);
  const int64_t size = params.candidate_size;
  const int64_t candidates = params.num_candidates > 0 ? keys / size : 0;
  ScratchRow row;
  row.maxima = keys;
  row.ratings = row.maxima + keys / kOctet;
  row.end = round_up(row.ratings + (size == 1 || size == kOctet ? 0 : candidates), kStepKeys);
  return row;
}

ScoreMode choose_mode(const IndexerParams& params) {
  const IndexerKeys& keys = params.keys;
  const bool codes = is_aligned(params.q, 16) && is_aligned(keys.codes, 16) && keys.block_stride % 16 == 0;
  const bool scales = is_aligned(params.q_scale, 4) && is_aligned(keys.scale, 4) && keys.scale_block_stride % 4 == 0;
  if (!codes || (is_mx(params.type) && !scales)) return ScoreMode::kUnalignedRow;
  return params.given_count == 0 && params.rows >= 2 * params.sequences ? ScoreMode::kTeam : ScoreMode::kRow;
}

}  // namespace

IndexerLayout lay_out_indexer(const IndexerParams& params) {
  IndexerLayout layout{.mode = choose_mode(params), .scratch = lay_out_scratch(params)};
  layout.reads_keys_once = params.rows <= params.sequences;
  constexpr int64_t kMaxTeam = kTeamColumns / 32;
  const auto fitting = clamped<int64_t>(kScratchBytes / (layout.scratch.end * 4), 1, kMaxChunkRows);
  const int64_t unit = fitting < kMaxTeam ? 1 : kMaxTeam;
  const int64_t chunks = ceil_div(params.rows, fitting / unit * unit);
  layout.chunk_rows = smaller(round_up(ceil_div(params.rows, chunks), unit), params.rows);
  return layout;
}

}  // namespace narrows::sm90
