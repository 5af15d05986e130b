// The second step of split-KV attention, on any GPU.
#pragma once

#include "ops/sparse_mla/cuda/plan.h"
#include "runtime/device_call.h"

namespace narrows::mla {

/// The results of each KV split, in scratch memory. A query is one head of one row, and has the index row × heads +
/// head. A row with a single split bypasses these buffers.
struct Partials {
  /// [splits, queries, kMlaValueDims], normalized. The dimensions are in the order of the accumulator's registers.
  float* out = nullptr;
  /// [splits, queries]. The first split includes the sink.
  float* lse = nullptr;
  int queries = 0;
};

/// Writes `out` and `lse` of the rows that have several splits.
void combine_splits(const DeviceCall& call, const SparseMlaParams& params, const SplitKvPlan& plan,
                    const Partials& partials);

}  // namespace narrows::mla
