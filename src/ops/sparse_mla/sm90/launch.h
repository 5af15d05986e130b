// The entry to the Hopper kernels. Each group size is compiled in a file of its own.
#pragma once

#include "ops/sparse_mla/sm90/division.h"
#include "runtime/device_call.h"

namespace narrows::mla_sm90 {

/// What the splits of rows leave for merge_splits. A row of one split leaves nothing. A line is one head of one row.
struct Partials {
  /// [splits, lines, kMlaValueDims], normalized. A line is in the order of the kernel's registers: see merge.cu.
  float* out = nullptr;
  /// [splits, lines]. The first split has the sink.
  float* lse = nullptr;
  int lines = 0;
};

template <int kHeads>
void attend(const DeviceCall& call, const SparseMlaParams& params, const Division& division, const Partials& partials);

void merge_splits(const DeviceCall& call, const SparseMlaParams& params, const Division& division,
                  const Partials& partials);

/// The whole operator.
void run(const DeviceCall& call, const SparseMlaParams& params, const Division& division);

}  // namespace narrows::mla_sm90
