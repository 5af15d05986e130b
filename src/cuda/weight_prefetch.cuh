// Prefetches the next GEMM's first weights into L2, so that DRAM does not idle while that GEMM launches.
#pragma once

#include "core/portable.h"
#include "cuda/global_memory.cuh"
#include "narrows/detail/weight_prefetch.h"

namespace narrows::cuda {

/// The work of CTA `cta` of prefetch.ctas. It needs no pdl_wait, since packed weights are immutable.
__device__ __forceinline__ void prefetch_weights(const detail::WeightPrefetch& prefetch, unsigned cta,
                                                 int64_t offset = 0) {
  const unsigned lines = prefetch.rows * prefetch.partitions * prefetch.lines;
  const unsigned share = (lines + prefetch.ctas - 1) / prefetch.ctas;
#pragma unroll 1
  for (unsigned line = cta * share + threadIdx.x; line < min((cta + 1) * share, lines); line += blockDim.x) {
    const unsigned segment = line / prefetch.lines;
    const unsigned row = segment / prefetch.partitions;
    const unsigned k_block = (segment - row * prefetch.partitions) * prefetch.k_blocks / prefetch.partitions;
    prefetch_to_l2(prefetch.data + offset + row * prefetch.row_stride + k_block * prefetch.k_block_bytes +
                   (line - segment * prefetch.lines) * detail::WeightPrefetch::kLineBytes);
  }
}

}  // namespace narrows::cuda
