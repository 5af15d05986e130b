#include <bit>

#include "ops/indexer/kernels.h"
#include "ops/indexer/sm90/launch.h"

namespace narrows {
namespace {

auto score_kernel_for(CodeType type) {
  if (type == CodeType::kInt8) return indexer::sm90::score_chunk<CodeType::kInt8>;
  if (type == CodeType::kFp8) return indexer::sm90::score_chunk<CodeType::kFp8>;
  if (type == CodeType::kHiFloat8) return indexer::sm90::score_chunk<CodeType::kHiFloat8>;
  return type == CodeType::kMxFp8 ? indexer::sm90::score_chunk<CodeType::kMxFp8>
                                  : indexer::sm90::score_chunk<CodeType::kMxFp4>;
}

}  // namespace

void sm90_indexer(const DeviceCall& call, const IndexerParams& params) {
  indexer::IndexerChunk chunk{.params = params,
                              .layout = indexer::chunk_layout(params),
                              .candidate_shift = std::countr_zero(static_cast<uint64_t>(params.candidate_size)),
                              .last_block = static_cast<int>(smaller<int64_t>(params.keys.blocks - 1, INT32_MAX))};
  // One allocation: the chunk's rows, and then a consumer call's plan and sorted candidates.
  const int64_t chunk_words = chunk.layout.chunk_rows * chunk.layout.scratch.end;
  const int64_t plan_words = params.given_count == 0 ? 0 : params.rows * int64_t{sizeof(RowView) / 4};
  const Tensor scratch = call.scratch(DType::kInt32, {chunk_words + plan_words + params.rows * params.given_count});
  chunk.scratch = static_cast<float*>(scratch.data);
  if (params.given_count > 0) {
    auto* plan = reinterpret_cast<RowView*>(chunk.scratch + chunk_words);
    int32_t* candidates = static_cast<int32_t*>(scratch.data) + chunk_words + plan_words;
    indexer::sort_candidates(call, params, candidates, plan);
    chunk.params.plan = plan;
    chunk.candidates = candidates;
  }

  for (; chunk.first_row < params.rows; chunk.first_row += chunk.rows) {
    chunk.rows = static_cast<int>(smaller(chunk.layout.chunk_rows, params.rows - chunk.first_row));
    score_kernel_for(params.type)(call, chunk);
    indexer::select_topk(call, chunk);
  }
  if (params.scores != nullptr) indexer::sort_by_score(call, params);
}

}  // namespace narrows
