// Chooses the weights that the kernel before a GEMM prefetches into L2.
#pragma once

#include "cuda/runtime.h"
#include "kernels/gemm/params.h"
#include "narrows/detail/weight_prefetch.h"

namespace narrows {

using detail::WeightPrefetch;

/// A quarter of the SMs issue enough requests to keep DRAM busy.
inline int count_prefetch_ctas(const cuda::DeviceProps& gpu) { return static_cast<int>(ceil_div(gpu.sm_count, 4)); }

/// About `bytes` in all, from the start of each of `partitions` equal parts of K, in the first `rows` of packed
/// weights.
WeightPrefetch prefetch_first_k_blocks(const GemmParams& params, int64_t rows, int partitions, int64_t bytes, int ctas);

}  // namespace narrows
