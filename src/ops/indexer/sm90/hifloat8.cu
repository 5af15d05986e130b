#include "ops/indexer/sm90/scores.cuh"

namespace narrows::sm90 {

template void score_chunk<CodeType::kHiFloat8>(const DeviceCall&, const IndexerChunk&);

}  // namespace narrows::sm90
