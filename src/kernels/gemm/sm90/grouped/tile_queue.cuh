// The grouped GEMM's dynamic tile scheduler. One warp of each CTA claims work tiles from a counter in global memory,
// and passes them to the others through a queue in shared memory.
//
// Experts' tiles take very different times. With a static schedule the CTAs would drift apart, and tiles that share an
// operand would no longer find it in L2.
#pragma once

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/tile_scheduler.h"
#include "kernels/gemm/sm90/plan.h"

namespace narrows::gemm::sm90 {

/// Whole warps call its functions.
class TileQueue {
 public:
  __device__ __forceinline__ TileQueue(const TileScheduler& scheduler, uint8_t* memory, int lane)
      : scheduler_(scheduler), slots_(reinterpret_cast<uint4*>(memory)), lane_(lane) {}

  /// By one thread.
  __device__ __forceinline__ void init(int reading_warps) const {
#pragma unroll
    for (unsigned slot = 0; slot < kSlots; ++slot) full(slot).init(1), empty(slot).init(reading_warps);
  }

  /// The claiming warp's loop, which starts with work tile `work`.
  template <class Body>
  __device__ __forceinline__ void claim_each(const GroupedWork& list, int work, Body body) const {
    int index = scheduler_.expert_tile_of(work);
    uint2 words = fetch(list, index);
    for (unsigned count = 0;; ++count) {
      wait_as_warp(empty(count), parity(count) ^ 1);
      if (lane_ == 0) {
        slots_[count % kSlots] = {words.x, words.y, static_cast<uint32_t>(work), 0};
        full(count).arrive();
      }
      const Tile tile = tile_of(words, work);
      if (tile.tokens == 0) return;
      // The next tile is seldom over 32 entries further on, so claiming it takes one round trip, and not two.
      const uint2 ahead = fetch(list, index + lane_);
      body(tile);
      __syncwarp();
      if (lane_ == 0) work = atomicAdd(list.claimed, 1);
      work = __shfl_sync(cuda::kFullMask, work, 0) + scheduler_.clusters;
      const int distance = scheduler_.expert_tile_of(work) - index;
      index += distance;
      words = distance < cuda::kWarpSize ? from_lane(ahead, distance) : fetch(list, index);
    }
  }

  /// Every other warp's loop.
  template <class Body>
  __device__ __forceinline__ void read_each(Body body) const {
    for (unsigned count = 0;; ++count) {
      wait_as_warp(full(count), parity(count));
      uint4 slot = {};
      if (lane_ == 0) {
        slot = slots_[count % kSlots];
        empty(count).arrive();
      }
      const Tile tile = tile_of({slot.x, slot.y}, static_cast<int>(slot.z));
      if (tile.tokens == 0) return;
      body(tile);
    }
  }

 private:
  static constexpr unsigned kSlots = 2;
  static_assert(kSlots * (sizeof(uint4) + 2 * cuda::Mbarrier::kBytes) == kTileQueueBytes);

  static __device__ uint32_t parity(unsigned count) { return count / kSlots % 2; }
  __device__ cuda::Mbarrier full(unsigned count) const {
    return cuda::Mbarrier{cuda::shared_address(slots_ + kSlots)}[count % kSlots];
  }
  __device__ cuda::Mbarrier empty(unsigned count) const { return full(count)[kSlots]; }

  /// Lane 0 then arrives for the warp. A lane that lagged past the slot's next use would miss the phase, and hang.
  static __device__ __forceinline__ void wait_as_warp(cuda::Mbarrier barrier, uint32_t phase) {
    barrier.wait(phase);
    __syncwarp();
  }

  __device__ __forceinline__ uint2 fetch(const GroupedWork& list, int index) const {
    return index < scheduler_.token_tiles ? __ldcg(reinterpret_cast<const uint2*>(list.tiles) + index) : uint2{};
  }

  static __device__ __forceinline__ uint2 from_lane(uint2 words, int lane) {
    return {__shfl_sync(cuda::kFullMask, words.x, lane), __shfl_sync(cuda::kFullMask, words.y, lane)};
  }

  /// From lane 0's arguments. The shuffles also tell the compiler that the tile is uniform.
  __device__ __forceinline__ Tile tile_of(uint2 words, int work) const {
    const Tile tile = scheduler_.tile(__shfl_sync(cuda::kFullMask, work, 0), bits_as<ExpertTile>(from_lane(words, 0)));
    __builtin_assume(tile.k_end > 0);
    return tile;
  }

  const TileScheduler& scheduler_;
  uint4* slots_;
  int lane_;
};

}  // namespace narrows::gemm::sm90
