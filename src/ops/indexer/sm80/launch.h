// Launches the mma.sync scoring kernel. Each format is compiled in a file of its own.
#pragma once

#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer::sm80 {

/// Writes the scores and group maxima of the chunk's rows to its scratch memory. FP8 and MXFP4 become float16.
template <CodeType kType>
void score_chunk(const DeviceCall& call, const IndexerChunk& chunk);

/// The same for aligned FP8, on FP8 tensor cores.
void score_chunk_as_fp8(const DeviceCall& call, const IndexerChunk& chunk);

}  // namespace narrows::indexer::sm80
