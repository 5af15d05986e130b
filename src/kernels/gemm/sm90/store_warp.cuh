// Overlaps a large tile's output stores with the next tile's main loop.
//
// All CTAs finish their tiles together, and L2 then needs microseconds to absorb the stores. Shared memory has no room
// for a whole output tile beside the pipeline, so the producers skip one stage after each tile and the epilogue writes
// into that. A dedicated warp issues the TMA stores from there, and then releases the stage.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// The output box of a warpgroup's accumulators, from column `column` on.
template <KernelConfig kConfig>
__device__ __forceinline__ cuda::Box output_box(const Cta<kConfig>& cta, const Tile& tile, int warpgroup, int column) {
  const int row = warpgroup * kWarpgroupM;
  return {&cta.arguments.out, tile.token + (kConfig.swap_ab ? column : row),
          tile.channel + (kConfig.swap_ab ? row : column)};
}

/// Stores a warpgroup's part of a subtile. In a grouped GEMM, the box is clipped after the expert's last token: see
/// make_output_map.
template <KernelConfig kConfig>
__device__ __forceinline__ void store_subtile(const Cta<kConfig>& cta, const Tile& tile, int warpgroup, int column,
                                              uint32_t from) {
  if constexpr (kConfig.grouped) {
    const int tokens = smaller(tile.tokens - warpgroup * kWarpgroupM, kWarpgroupM);
    if (tokens <= 0) return;
    cuda::tma_store({&cta.arguments.out, kWarpgroupM - tokens, tile.channel + column},
                    tile.token + warpgroup * kWarpgroupM + tokens, from, cuda::CacheHint::kEvictFirst);
  } else {
    cuda::tma_store(output_box(cta, tile, warpgroup, column), from);
  }
}

/// A tile's output in shared memory: as many subtiles as fit in the skipped stage, and the rest in the staging buffer.
template <KernelConfig kConfig>
class OutputSubtiles {
 public:
  static constexpr int kCount = count_subtiles(kConfig.block_n);
  static constexpr int kInStage =
      smaller(kCount, (Cta<kConfig>::kWeightBytes + Cta<kConfig>::kTokenBytes) / kSubtileBytes);

  __device__ OutputSubtiles(const Cta<kConfig>& cta, int stage)
      : stage_(cuda::shared_address(cta.weights(stage))),
        staging_(cuda::shared_address(cta.memory) + cta.layout().staging) {}

  __device__ uint32_t address(int subtile) const {
    return subtile < kInStage ? stage_ + subtile * kSubtileBytes : staging_ + (subtile - kInStage) * kSubtileBytes;
  }
  static __device__ int first_column(int subtile) { return smaller(subtile * kSubtileN, kConfig.block_n - kSubtileN); }

  /// Each consumer arrives when it has written its part of a subtile, and the store warp waits for all of them.
  static __device__ void arrive(int subtile) { cuda::named_barrier_arrive(barrier(subtile), kThreads); }
  static __device__ void wait(int subtile) {
    __syncwarp();
    cuda::named_barrier_sync(barrier(subtile), kThreads);
  }

 private:
  static constexpr int kFirstBarrier = static_cast<int>(NamedBarrier::kFirstSubtile);
  static constexpr int kThreads = kConsumerThreads + cuda::kWarpSize;
  static_assert(kFirstBarrier + kCount <= cuda::kNamedBarriers);

  static __device__ NamedBarrier barrier(int subtile) { return static_cast<NamedBarrier>(kFirstBarrier + subtile); }

  uint32_t stage_;
  uint32_t staging_;
};

/// Releases the skipped stage on behalf of the consumer warps, and then the staging buffer.
template <KernelConfig kConfig>
__device__ __forceinline__ void release_output_buffers(const Cta<kConfig>& cta, int stage) {
  cuda::tma_store_wait<1>();
  __syncwarp();
  if (cta.lane < kConsumerWarps * cta.scheduler().multicast) {
    const uint32_t empty = cuda::map_shared_rank(cta.empty_barrier(stage).address, cta.lane / kConsumerWarps);
    cuda::Mbarrier{empty}.arrive_remote();
  }
  cuda::tma_store_wait();
  __syncwarp();
  if (cta.lane == 0) cta.staging_empty().arrive();
}

template <KernelConfig kConfig>
__device__ void run_store_warp(const Cta<kConfig>& cta) {
  int stage = -1;
  int k_blocks = 0;  // Since that stage.
  cta.for_each_tile([&](const Tile& tile) {
    k_blocks += tile.k_end - tile.k_begin;
    if (!cta.finishes(tile)) return;
    // Not after the last tile, when the other CTA of a multicast may exit before the arrival reaches it.
    if (stage >= 0) release_output_buffers(cta, stage);
    stage = (stage + k_blocks + 1) % cta.layout().stages;
    k_blocks = 0;
    const OutputSubtiles subtiles(cta, stage);
    const auto store = [&](int first, int last) {
#pragma unroll 1
      for (int subtile = first; subtile < last; ++subtile) {
        subtiles.wait(subtile);
        if (!cuda::elect_one()) continue;
        cuda::fence_proxy_async();
#pragma unroll
        for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
          store_subtile(cta, tile, warpgroup, subtiles.first_column(subtile),
                        subtiles.address(subtile) + warpgroup * kSubtileBytes / 2);
        }
      }
      cuda::tma_store_commit();
    };
    store(0, subtiles.kInStage);
    store(subtiles.kInStage, subtiles.kCount);
  });
  cuda::tma_store_wait();
}

}  // namespace narrows::gemm::sm90
