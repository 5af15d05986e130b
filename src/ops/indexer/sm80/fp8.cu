#include "ops/indexer/sm80/kernel.cuh"

namespace narrows::indexer::sm80 {

template void score_chunk<CodeType::kFp8>(const DeviceCall&, const IndexerChunk&);

void score_chunk_as_fp8(const DeviceCall& call, const IndexerChunk& chunk) {
  launch_aligned<CodeType::kFp8, OperandFormat<CodeType::kFp8>>(call, chunk);
}

}  // namespace narrows::indexer::sm80
