#include "ops/indexer/sm90/launch.h"

#include "ops/indexer/kernels.h"

namespace narrows::indexer::sm90 {
namespace {

auto score_kernel_for(CodeType type) {
  if (type == CodeType::kInt8) return score_chunk<CodeType::kInt8>;
  if (type == CodeType::kFp8) return score_chunk<CodeType::kFp8>;
  if (type == CodeType::kHiFloat8) return score_chunk<CodeType::kHiFloat8>;
  return type == CodeType::kMxFp8 ? score_chunk<CodeType::kMxFp8> : score_chunk<CodeType::kMxFp4>;
}

void run(const DeviceCall& call, const IndexerParams& params, ScoreMode mode) {
  run_chunks(call, params, mode, score_kernel_for(params.type), select_topk_in_clusters);
}

}  // namespace
}  // namespace narrows::indexer::sm90

namespace narrows {

void sm90_indexer(const DeviceCall& call, const IndexerParams& params) {
  indexer::sm90::run(call, params, indexer::choose_aligned_mode(params));
}

void sm90_unaligned_indexer(const DeviceCall& call, const IndexerParams& params) {
  indexer::sm90::run(call, params, indexer::ScoreMode::kUnalignedRow);
}

}  // namespace narrows
