// The indexer's kernels, and the entry point with a choice among them.
#pragma once

#include "narrows/indexer.h"
#include "ops/indexer/params.h"
#include "runtime/device_call.h"

namespace narrows {

using IndexerKernel = void (*)(const DeviceCall& call, const IndexerParams& params);

void reference_indexer(const DeviceCall& call, const IndexerParams& params);
void cpu_indexer(const DeviceCall& call, const IndexerParams& params);
/// These two exist only in a build with CUDA.
void sm90_indexer(const DeviceCall& call, const IndexerParams& params);
void cuda_prepare_indices(const DeviceCall& call, const PrepareIndicesParams& params);

void indexer_topk_with(IndexerKernel kernel, const Context& context, const IndexerArguments& arguments,
                       const IndexerResult& out);

}  // namespace narrows
