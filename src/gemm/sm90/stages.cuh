// A consumer warp's side of the ring of stages.
#pragma once

#include "cuda/wgmma.cuh"
#include "gemm/sm90/block.cuh"

namespace narrows::sm90 {

inline constexpr int kStepsPerSlice = kSliceColumns / cuda::kMmaDepth;

template <Variant kVariant>
class StageReader {
 public:
  __device__ explicit StageReader(const Block<kVariant>& block)
      : block_(block),
        free_{cuda::address_in_block(block.stage_free(0).address,
                                     block.pair_rank() + (block.lane & (block.tiles().pair - 1)))} {}

  /// Waits for the next stage and returns it.
  __device__ __forceinline__ int acquire() {
    const int stage = position.slot;
    block_.stage_full(stage).wait(position.parity);
    // Gathered tokens were written by threads, and the tensor cores read memory as the copy engine does.
    if (block_.gathers()) cuda::publish_to_copy_engine();
    position.advance(block_.layout().stages);
    return stage;
  }

  /// Both loaders of a pair write into a stage, so both hear that it is free.
  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    if (block_.lane < block_.tiles().pair) free_[2 * stage].arrive_in_cluster();
  }

  /// This warpgroup's half of the left operand, unless that is four-bit weights.
  __device__ __forceinline__ cuda::SharedOperand left(int stage) const {
    const uint8_t* lines = kVariant.tokens_left ? block_.tokens(stage) : block_.weights(stage);
    return {cuda::shared_address(lines) + block_.warp / 4 * kWarpgroupLines * kSliceColumns};
  }

  __device__ __forceinline__ cuda::SharedOperand right(int stage, int first_line = 0) const {
    const uint8_t* lines = kVariant.tokens_left ? block_.weights(stage) : block_.tokens(stage);
    return {cuda::shared_address(lines) + first_line * kSliceColumns};
  }

  /// The next stage.
  cuda::RingPosition position;

 private:
  const Block<kVariant>& block_;
  cuda::Barrier free_;
};

/// A tile's slices, for operands that need nothing between the stages and the tensor cores. `mma` takes the arguments
/// that follow the sums in cuda::mma.
template <Variant kVariant, class Sums, class Mma>
__device__ __forceinline__ void add_to_one_sum(StageReader<kVariant>& reader, const Tile& tile, Sums& sums, Mma mma) {
  int previous = 0;
  cuda::pin(sums);
  for (int slice = tile.first_slice; slice < tile.last_slice; ++slice) {
    const int stage = reader.acquire();
    cuda::begin_mma_batch();
#pragma unroll
    for (int step = 0; step < kStepsPerSlice; ++step) {
      mma(reader.left(stage), reader.right(stage), step, true);
    }
    cuda::end_mma_batch();
    cuda::wait_for_mma<1>();
    if (slice > tile.first_slice) reader.release(previous);
    previous = stage;
  }
  cuda::wait_for_mma<0>();
  cuda::pin(sums);
  reader.release(previous);
}

/// Each kind of operand specializes this with a type `Sum`, uint32_t for int32 or float, and
/// `static void add_slices(block, reader, tile, Sum (&sums)[kVariant.width / 2])`, where the sums start at zero.
template <Variant kVariant>
struct Multiplier;

}  // namespace narrows::sm90
