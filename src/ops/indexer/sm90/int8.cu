#include "ops/indexer/sm90/kernel.cuh"

namespace narrows::indexer::sm90 {

template void score_chunk<CodeType::kInt8>(const DeviceCall&, const IndexerChunk&);

}  // namespace narrows::indexer::sm90
