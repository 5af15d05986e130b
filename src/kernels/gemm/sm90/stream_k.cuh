// The stream-K fix-up, through global memory.
//
// A CTA that leaves a tile unfinished writes its accumulators to its slot of the workspace, and then sets a flag for
// each warp. The CTA with the tile's last K block adds them in a fixed order, so results are deterministic. It waits
// only for CTAs with lower indices, which the GPU starts first, and for the part that each of those computes first.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/warp.cuh"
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
template <KernelConfig kConfig>
__device__ __forceinline__ bool reduce_stream_k(const Cta<kConfig>& cta, const Tile& tile,
                                                float (&acc)[kConfig.block_n / 2]) {
  // A lane moves four accumulators at a time, which for the warp is a fragment of 16 × 8.
  constexpr int kFragments = kConfig.block_n / 8;
  constexpr int kSlot = kConsumerThreads * kFragments;
  const StreamKWorkspace& workspace = cta.arguments.stream_k;
  const int live = (cta.token_end(tile) - tile.token + 7) / 8;
  const int own_warp = cta.cluster * kConsumerWarps + cta.warp;
  float4* partials = workspace.partials + own_warp * kFragments * cuda::kWarpSize + cta.lane;
  if (!cta.finishes(tile)) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const float* own = acc + 4 * fragment;
      if (fragment < live) __stcg(partials + fragment * cuda::kWarpSize, {own[0], own[1], own[2], own[3]});
    }
    __syncwarp();
    if (cta.lane == 0) cta.partials_full().arrive();
    return false;
  }

  const int others = cta.scheduler().ctas_before(tile);
  uint64_t* flag = workspace.flags + own_warp - (cta.lane + 1) * kConsumerWarps;
  // A loop that lanes left one by one would cost the main loop its uniform registers.
  while (__any_sync(cuda::kFullMask, cta.lane < others && cuda::load_acquire(flag) != workspace.ready)) {
  }
  __syncwarp();
  if (cta.lane < others) *flag = 0;  // The next launch may get the same memory.
  // Narrow tiles load several CTAs' slots in one round trip to L2.
  constexpr int kTogether = ceil_div(64, kConfig.block_n);
#pragma unroll 1
  for (int left = others; left > 0; left -= kTogether, partials -= kTogether * kSlot) {
    float4 loaded[kTogether * kFragments];
#pragma unroll
    for (int i = 0; i < kTogether * kFragments; ++i) {
      const float4* from = partials - (i / kFragments + 1) * kSlot + i % kFragments * cuda::kWarpSize;
      loaded[i] = i / kFragments < left && i % kFragments < live ? __ldcg(from) : float4{};
    }
#pragma unroll
    for (int i = 0; i < kTogether * kFragments; ++i) {
      float* own = acc + i % kFragments * 4;
      own[0] += loaded[i].x, own[1] += loaded[i].y, own[2] += loaded[i].z, own[3] += loaded[i].w;
    }
  }
  return true;
}

}  // namespace narrows::gemm::sm90
