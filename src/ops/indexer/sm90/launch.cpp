#include "ops/indexer/sm90/launch.h"

#include <bit>

#include "ops/indexer/kernels.h"

namespace narrows::indexer::sm90 {
namespace {

auto score_kernel_for(CodeType type) {
  if (type == CodeType::kInt8) return score_chunk<CodeType::kInt8>;
  if (type == CodeType::kFp8) return score_chunk<CodeType::kFp8>;
  if (type == CodeType::kHiFloat8) return score_chunk<CodeType::kHiFloat8>;
  return type == CodeType::kMxFp8 ? score_chunk<CodeType::kMxFp8> : score_chunk<CodeType::kMxFp4>;
}

void run_chunks(const DeviceCall& call, const IndexerParams& params, ScoreMode mode) {
  IndexerChunk chunk{.params = params,
                     .layout = chunk_layout(params, mode),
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
    sort_candidates(call, params, candidates, plan);
    chunk.params.plan = plan;
    chunk.candidates = candidates;
  }

  for (; chunk.first_row < params.rows; chunk.first_row += chunk.rows) {
    chunk.rows = static_cast<int>(smaller(chunk.layout.chunk_rows, params.rows - chunk.first_row));
    score_kernel_for(params.type)(call, chunk);
    select_topk(call, chunk);
  }
  if (params.scores != nullptr) sort_by_score(call, params);
}

}  // namespace
}  // namespace narrows::indexer::sm90

namespace narrows {

void sm90_indexer(const DeviceCall& call, const IndexerParams& params) {
  indexer::sm90::run_chunks(call, params, indexer::choose_aligned_mode(params));
}

std::string_view sm90_indexer_unsupported_reason(const DeviceCall& /*call*/, const IndexerParams& params) {
  const IndexerKeys& keys = params.keys;
  if (!is_aligned(params.q, 16) || !is_aligned(keys.codes, 16) || keys.block_stride % 16 != 0) {
    return "q and every page of k must start at a multiple of 16 bytes";
  }
  const bool scales = is_aligned(params.q_scale, 4) && is_aligned(keys.scale, 4) && keys.scale_block_stride % 4 == 0;
  return is_mx(params.type) && !scales ? "q_scale and every page of k_scale must start at a multiple of 4 bytes" : "";
}

void sm90_unaligned_indexer(const DeviceCall& call, const IndexerParams& params) {
  indexer::sm90::run_chunks(call, params, indexer::ScoreMode::kUnalignedRow);
}

}  // namespace narrows
