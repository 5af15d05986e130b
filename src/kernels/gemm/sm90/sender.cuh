// The way out for a wide tile's results. All blocks finish their tiles together, and L2 then needs microseconds to take
// what they store. Shared memory has no room to hold a tile meanwhile, so the loaders lend it a stage, and a warp sends
// the results from there and gives the stage back, while the consumers multiply the next tile.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/block.cuh"

namespace narrows::sm90 {

/// Where a warpgroup's results go, from a line of the right operand on.
template <Variant kVariant>
__device__ __forceinline__ cuda::Box result_box(const Block<kVariant>& block, const Tile& tile, int warpgroup,
                                                int right) {
  const int left = warpgroup * kWarpgroupLines;
  return {&block.arguments.results, tile.token + (kVariant.tokens_left ? left : right),
          tile.row + (kVariant.tokens_left ? right : left)};
}

/// Sends a warpgroup's part of a piece. A group's box is cut off after its last token: see make_result_map.
template <Variant kVariant>
__device__ __forceinline__ void send_box(const Block<kVariant>& block, const Tile& tile, int warpgroup, int right,
                                         uint32_t from) {
  if constexpr (kVariant.grouped) {
    const int tokens = smaller(tile.tokens - warpgroup * kWarpgroupLines, kWarpgroupLines);
    if (tokens <= 0) return;
    cuda::tma_store({&block.arguments.results, kWarpgroupLines - tokens, tile.row + right},
                    tile.token + warpgroup * kWarpgroupLines + tokens, from, cuda::CacheHint::kEvictFirst);
  } else {
    cuda::tma_store(result_box(block, tile, warpgroup, right), from);
  }
}

/// A tile's results in shared memory: as many pieces as fit in the lent stage, and the rest in the staging buffer.
template <Variant kVariant>
class Pieces {
 public:
  static constexpr int kCount = count_pieces(kVariant.width);
  static constexpr int kInStage =
      smaller(kCount, (Block<kVariant>::kWeightBytes + Block<kVariant>::kTokenBytes) / kPieceBytes);

  __device__ Pieces(const Block<kVariant>& block, int stage)
      : stage_(cuda::shared_address(block.weights(stage))),
        staging_(cuda::shared_address(block.memory) + block.layout().staging) {}

  __device__ uint32_t address(int piece) const {
    return piece < kInStage ? stage_ + piece * kPieceBytes : staging_ + (piece - kInStage) * kPieceBytes;
  }
  static __device__ int first_line(int piece) { return smaller(piece * kPieceLines, kVariant.width - kPieceLines); }

  /// Each consumer announces a piece when it has written its part, and the sender waits for that.
  static __device__ void announce(int piece) { cuda::named_barrier_arrive(kFirstBarrier + piece, kThreads); }
  static __device__ void await(int piece) {
    __syncwarp();
    cuda::named_barrier_sync(kFirstBarrier + piece, kThreads);
  }

 private:
  static constexpr int kFirstBarrier = 5;  // After those of the epilogue and of Turns.
  static constexpr int kThreads = kConsumerThreads + cuda::kWarpSize;

  uint32_t stage_;
  uint32_t staging_;
};

/// Frees the lent stage, in the place of the consumer warps, and then the staging buffer.
template <Variant kVariant>
__device__ __forceinline__ void give_back(const Block<kVariant>& block, int stage) {
  cuda::tma_store_wait<1>();
  __syncwarp();
  if (block.lane < kConsumerWarps * block.tiles().pair) {
    const uint32_t free = cuda::map_shared_rank(block.stage_free(stage).address, block.lane / kConsumerWarps);
    cuda::Mbarrier{free}.arrive_remote();
  }
  cuda::tma_store_wait();
  __syncwarp();
  if (block.lane == 0) block.staging_free().arrive();
}

template <Variant kVariant>
__device__ void send_results(const Block<kVariant>& block) {
  int stage = -1;
  block.for_each_tile([&](const Tile& tile) {
    // Not after the last tile, when the other block of a pair may be gone before a signal reaches it.
    if (stage >= 0) give_back(block, stage);
    stage = (stage + block.tiles().slices + 1) % block.layout().stages;
    const Pieces pieces(block, stage);
    const auto send = [&](int first, int last) {
#pragma unroll 1
      for (int piece = first; piece < last; ++piece) {
        pieces.await(piece);
        if (!cuda::elect_one()) continue;
        cuda::fence_proxy_async();
#pragma unroll
        for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
          send_box(block, tile, warpgroup, pieces.first_line(piece),
                   pieces.address(piece) + warpgroup * kPieceBytes / 2);
        }
      }
      cuda::tma_store_commit();
    };
    send(0, pieces.kInStage);
    send(pieces.kInStage, pieces.kCount);
  });
  cuda::tma_store_wait();
}

}  // namespace narrows::sm90
