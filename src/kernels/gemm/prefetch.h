// Chooses the weights that the kernel before a GEMM prefetches into L2.
#pragma once

#include "kernels/gemm/params.h"
#include "narrows/detail/weight_prefetch.h"

namespace narrows {

using detail::WeightPrefetch;

/// About `bytes` in all, from the start of each of `partitions` equal parts of K, in the first `rows` of packed
/// weights.
WeightPrefetch prefetch_first_k_blocks(const GemmParams& params, int64_t rows, int partitions, int64_t bytes, int ctas);

}  // namespace narrows
