#include "ops/indexer/sm80/launch.h"

#include "ops/indexer/kernels.h"

namespace narrows {
namespace {

indexer::ChunkKernel score_kernel_for(CodeType type) {
  using indexer::sm80::score_chunk;
  if (type == CodeType::kInt8) return score_chunk<CodeType::kInt8>;
  if (type == CodeType::kFp8) return score_chunk<CodeType::kFp8>;
  if (type == CodeType::kHiFloat8) return score_chunk<CodeType::kHiFloat8>;
  return type == CodeType::kMxFp8 ? score_chunk<CodeType::kMxFp8> : score_chunk<CodeType::kMxFp4>;
}

}  // namespace

void sm80_indexer(const DeviceCall& call, const IndexerParams& params) {
  run_chunks(call, params, indexer::choose_aligned_mode(params), score_kernel_for(params.type), indexer::select_topk);
}

void sm80_fp8_indexer(const DeviceCall& call, const IndexerParams& params) {
  run_chunks(call, params, indexer::choose_aligned_mode(params), indexer::sm80::score_chunk_as_fp8,
             indexer::select_topk);
}

void sm80_unaligned_indexer(const DeviceCall& call, const IndexerParams& params) {
  run_chunks(call, params, indexer::ScoreMode::kUnalignedRow, score_kernel_for(params.type), indexer::select_topk);
}

}  // namespace narrows
