// Launches the Hopper scoring kernel. Each format is compiled in a file of its own.
#pragma once

#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer::sm90 {

/// Writes the scores and group maxima of the chunk's rows to its scratch memory.
template <CodeType kType>
void score_chunk(const DeviceCall& call, const IndexerChunk& chunk);

/// As select_topk, which it calls unless rows are so few that a cluster can share each.
void select_topk_in_clusters(const DeviceCall& call, const IndexerChunk& chunk);

}  // namespace narrows::indexer::sm90
