// The entries of the indexer's kernel tables, which are in op.cpp and prepare_indices.cpp.
#pragma once

#include "ops/indexer/params.h"
#include "runtime/device_call.h"

namespace narrows {

void cpu_indexer(const DeviceCall& call, const IndexerParams& params);

// The rest exists only in a build with CUDA.

void sm90_indexer(const DeviceCall& call, const IndexerParams& params);
/// Loads codes and scales a byte at a time, and scores one row at a time.
void sm90_unaligned_indexer(const DeviceCall& call, const IndexerParams& params);

void sm80_indexer(const DeviceCall& call, const IndexerParams& params);
/// For FP8 codes only, which it multiplies on FP8 tensor cores.
void sm80_fp8_indexer(const DeviceCall& call, const IndexerParams& params);
void sm80_unaligned_indexer(const DeviceCall& call, const IndexerParams& params);

void cuda_prepare_indices(const DeviceCall& call, const PrepareIndicesParams& params);

}  // namespace narrows
