#include "ops/indexer/sm80/kernel.cuh"

namespace narrows::indexer::sm80 {

template void score_chunk<CodeType::kMxFp4>(const DeviceCall&, const IndexerChunk&);

}  // namespace narrows::indexer::sm80
