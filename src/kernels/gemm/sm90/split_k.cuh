// The split-K reduction, through distributed shared memory.
#pragma once

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// The CTA of K partition h reduces the rows of warpgroup h. The other CTAs write their accumulators into its idle
/// stages, and it adds them in partition order, so results are deterministic. Returns whether this warpgroup now holds
/// the reduced accumulators.
template <KernelConfig kConfig, class Accum>
__device__ __forceinline__ bool reduce_split_k(const Cta<kConfig>& cta, const Tile& tile,
                                               Accum (&acc)[kConfig.block_n / 2]) {
  // A lane sends four accumulators at a time, which for the warp is a fragment of 16 × 8.
  constexpr int kFragments = kConfig.block_n / 8;
  constexpr int kBytes = cuda::kWarpSize * sizeof(uint4);
  constexpr int kPartitionBytes = partial_tile_bytes(kConfig.block_n);
  const TileScheduler& scheduler = cta.scheduler();
  const int partition = scheduler.k_partition(cta.rank);
  const int owner = cta.warp / 4;
  const int live = kConfig.swap_ab ? clamped((cta.token_end(tile) - tile.token + 7) / 8, 0, kFragments) : kFragments;
  const int offset = cta.warp % 4 * kFragments * kBytes + cta.lane * sizeof(uint4);
  if (cta.lane == 0) {
    cta.partials_full().arrive_and_expect_tx(partition == owner ? (scheduler.split_k - 1) * live * kBytes : 0);
  }
  __syncwarp();
  cuda::cluster_sync();

  if (partition != owner) {
    const int rank = owner * scheduler.multicast + (cta.rank & (scheduler.multicast - 1));
    const uint32_t buffer =
        cuda::shared_address(cta.memory) + (partition > owner ? partition - 1 : partition) * kPartitionBytes;
    const uint32_t to = cuda::map_shared_rank(buffer + offset, rank);
    const cuda::Mbarrier done{cuda::map_shared_rank(cta.partials_full().address, rank)};
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (fragment < live) cuda::st_async(to + fragment * kBytes, as_uint4(acc + 4 * fragment), done);
    }
    return false;
  }

  cta.partials_full().wait(0);
  const uint8_t* from = cta.memory + offset;
#pragma unroll(kConfig.block_n > 32 ? 1 : 2)
  for (int other = 1; other < scheduler.split_k; ++other, from += kPartitionBytes) {
    // Fragments past the last token were not sent. They hold stale data, and their results are never stored.
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const uint4 words = *reinterpret_cast<const uint4*>(from + fragment * kBytes);
      acc[4 * fragment] += bits_as<Accum>(words.x), acc[4 * fragment + 1] += bits_as<Accum>(words.y);
      acc[4 * fragment + 2] += bits_as<Accum>(words.z), acc[4 * fragment + 3] += bits_as<Accum>(words.w);
    }
  }
  return true;
}

}  // namespace narrows::gemm::sm90
