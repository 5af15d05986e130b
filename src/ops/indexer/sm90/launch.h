// The indexer's Hopper kernels, in the order in which a call runs them.
#pragma once

#include "ops/indexer/sm90/plan.h"
#include "runtime/device_call.h"

namespace narrows::sm90 {

/// Writes IndexerChunk::runs, and the plan that goes with it.
void sort_candidates(const DeviceCall& call, const IndexerParams& params, int32_t* runs, RowView* plan);

template <CodeType kType>
void score_chunk(const DeviceCall& call, const IndexerChunk& chunk);

/// Writes each row's indices, scores and candidates in rising order of index.
void select_from_chunk(const DeviceCall& call, const IndexerChunk& chunk);

/// Puts the indices and scores in rank order.
void sort_by_rank(const DeviceCall& call, const IndexerParams& params);

}  // namespace narrows::sm90
