// The order of a GPU call's kernels, for either family.
#include <bit>

#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer {

void run_chunks(const DeviceCall& call, const IndexerParams& params, ScoreMode mode, ChunkKernel score,
                ChunkKernel select) {
  IndexerChunk chunk{.params = params,
                     .layout = chunk_layout(params, mode),
                     .candidate_shift = std::countr_zero(static_cast<uint64_t>(params.candidate_size)),
                     .last_block = static_cast<int>(smaller<int64_t>(params.keys.blocks - 1, INT32_MAX))};
  const Tensor scratch = call.scratch(DType::kInt32, {chunk.layout.words});
  chunk.scratch = static_cast<float*>(scratch.data);
  auto* plan = reinterpret_cast<RowView*>(chunk.scratch + chunk.layout.plan_offset);
  if (params.given_count > 0) {
    int32_t* candidates = static_cast<int32_t*>(scratch.data) + chunk.layout.candidates_offset;
    sort_candidates(call, params, candidates, plan);
    chunk.candidates = candidates;
  } else if (chunk.layout.writes_plan) {
    const KeyBlocks& blocks = params.keys;
    cuda::launch_for_each(call.stream(), params.rows, IndexerPlanWriter{params.lengths, blocks, plan});
  }
  if (chunk.layout.writes_plan) chunk.params.plan = plan;

  for (; chunk.first_row < params.rows; chunk.first_row += chunk.rows) {
    chunk.rows = static_cast<int>(smaller(chunk.layout.chunk_rows, params.rows - chunk.first_row));
    score(call, chunk);
    select(call, chunk);
  }
  if (params.scores != nullptr) sort_by_score(call, params);
}

}  // namespace narrows::indexer
