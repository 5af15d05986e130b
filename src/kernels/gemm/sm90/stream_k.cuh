// Hopper's side of the stream-K fix-up, which kernels/gemm/cuda/stream_k.cuh describes.
#pragma once

#include "cuda/global_memory.cuh"
#include "kernels/gemm/cuda/stream_k.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// For the store warp. The fence takes microseconds while the SM's loads are queued, so no consumer may wait for it.
template <KernelConfig kConfig>
__device__ __forceinline__ void publish_stream_k(const Cta<kConfig>& cta) {
  const StreamKWorkspace& workspace = cta.arguments.stream_k;
  cta.for_each_tile([&](const Tile& tile) {
    if (cta.finishes(tile)) return;
    cta.partials_full().wait(0);
    if (cta.lane < kConsumerWarps) {
      cuda::store_release(workspace.flags + cta.cluster * kConsumerWarps + cta.lane, workspace.ready);
    }
    __syncwarp();
  });
}

/// Returns whether this CTA now holds the accumulators of all of K.
template <KernelConfig kConfig, class Accum>
__device__ __forceinline__ bool reduce_stream_k(const Cta<kConfig>& cta, const Tile& tile,
                                                Accum (&acc)[kConfig.block_n / 2]) {
  const StreamKSlot<kConsumerWarps, kConfig.block_n / 8, Accum> slot(
      cta.arguments.stream_k, cta.cluster, cta.warp, cta.lane, (cta.token_end(tile) - tile.token + 7) / 8);
  if (!cta.finishes(tile)) {
    slot.store(acc);
    if (cta.lane == 0) cta.partials_full().arrive();
    return false;
  }
  slot.add_earlier(cta.scheduler().ctas_before(tile), acc);
  return true;
}

}  // namespace narrows::gemm::sm90
