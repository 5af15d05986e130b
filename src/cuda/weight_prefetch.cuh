// Prefetches the next GEMM's first weights into L2, so that DRAM does not idle while that GEMM launches.
#pragma once

#include "core/portable.h"
#include "cuda/global_memory.cuh"
#include "narrows/detail/weight_prefetch.h"

namespace narrows::cuda {

/// The work of CTA `cta` of prefetch.ctas. It needs no pdl_wait, since packed weights are immutable.
__device__ __forceinline__ void prefetch_weights(const detail::WeightPrefetch& prefetch, unsigned cta,
                                                 int64_t offset = 0) {
  const unsigned pieces = prefetch.rows * prefetch.partitions * prefetch.pieces;
  const unsigned share = (pieces + prefetch.ctas - 1) / prefetch.ctas;
#pragma unroll 1
  for (unsigned piece = cta * share + threadIdx.x; piece < min((cta + 1) * share, pieces); piece += blockDim.x) {
    const unsigned segment = piece / prefetch.pieces;
    const unsigned row = segment / prefetch.partitions;
    const unsigned k_block = (segment - row * prefetch.partitions) * prefetch.k_blocks / prefetch.partitions;
    const uint8_t* from = prefetch.data + offset + row * prefetch.row_stride + k_block * prefetch.k_block_bytes +
                          (piece - segment * prefetch.pieces) * prefetch.piece_bytes;
    if (prefetch.mode == 0)
      bulk_prefetch_to_l2(from, prefetch.piece_bytes);
    else if (prefetch.mode == 1)
      asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
                   "r"(prefetch.piece_bytes), "l"(static_cast<uint64_t>(CacheHint::kEvictFirst)));  // KNOB
    else
      prefetch_to_l2(from);  // KNOB
  }
}

}  // namespace narrows::cuda
