// A consumer warp's side of the ring of stages.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/block.cuh"

namespace narrows::sm90 {

inline constexpr int kStepsPerSlice = kSliceColumns / cuda::kWgmmaK;

template <Variant kVariant>
__device__ __forceinline__ void wait_for_stage(const Block<kVariant>& block, cuda::Mbarrier full, uint32_t parity) {
  full.wait(parity);
  // Gathered tokens were written by threads, and the tensor cores read memory as the copy engine does.
  if (block.gathers()) cuda::fence_proxy_async();
}

template <Variant kVariant>
class StageReader {
 public:
  __device__ explicit StageReader(const Block<kVariant>& block)
      : block_(block),
        free_{cuda::map_shared_rank(block.stage_free(0).address,
                                    block.pair_rank() + (block.lane & (block.tiles().pair - 1)))} {}

  /// Waits for the next stage and returns it.
  __device__ __forceinline__ int acquire() {
    const int stage = position.index;
    wait_for_stage(block_, block_.stage_full(stage), position.phase);
    position.advance(block_.layout().stages);
    return stage;
  }

  /// Both loaders of a pair write into a stage, so both hear that it is free.
  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    if (block_.lane < block_.tiles().pair) free_[2 * stage].arrive_remote();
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
  cuda::PipelineState position;

 private:
  const Block<kVariant>& block_;
  cuda::Mbarrier free_;
};

/// A reader's place during one tile, for loops whose tensor cores idle while it is worked out. It carries the stage's
/// addresses from slice to slice.
template <Variant kVariant>
class StageCursor {
 public:
  __device__ __forceinline__ StageCursor(const Block<kVariant>& block, StageReader<kVariant>& reader)
      : block_(block), position_(reader.position), first_(place_of(0)), now_(place_of(position_.index)) {}

  __device__ __forceinline__ int stage() const { return position_.index; }
  __device__ __forceinline__ void wait() const { wait_for_stage(block_, now_.full, position_.phase); }

  __device__ __forceinline__ void advance() {
    now_ = {now_.weights.after(block_.stage_bytes()), now_.scales + block_.layout().scale_bytes, now_.full[2]};
    if (++position_.index == block_.layout().stages) {
      position_ = {0, position_.phase ^ 1};
      now_ = first_;
    }
  }

  __device__ __forceinline__ cuda::SharedDescriptor left() const {
    return now_.weights.after((kVariant.tokens_left ? kWeightBytes : 0) +
                              block_.warp / 4 * kWarpgroupLines * kSliceColumns);
  }
  __device__ __forceinline__ cuda::SharedDescriptor right(int first_line) const {
    return now_.weights.after((kVariant.tokens_left ? 0 : kWeightBytes) + first_line * kSliceColumns);
  }
  __device__ __forceinline__ const float* scales() const {
    return reinterpret_cast<const float*>(block_.memory + now_.scales);
  }

 private:
  static constexpr int kWeightBytes = Block<kVariant>::kWeightBytes;

  struct Place {
    cuda::SharedDescriptor weights;
    int scales;
    cuda::Mbarrier full;
  };

  __device__ __forceinline__ Place place_of(int stage) const {
    return {cuda::SharedOperand{cuda::shared_address(block_.weights(stage))}.packed(),
            static_cast<int>(block_.scales(stage) - block_.memory), block_.stage_full(stage)};
  }

  const Block<kVariant>& block_;
  cuda::PipelineState& position_;
  const Place first_;
  Place now_;
};

/// A tile's slices, for operands that need nothing between the stages and the tensor cores. `mma` takes the arguments
/// that follow the sums in cuda::wgmma.
template <Variant kVariant, class Sums, class Mma>
__device__ __forceinline__ void add_to_one_sum(StageReader<kVariant>& reader, const Tile& tile, Sums& sums, Mma mma) {
  int previous = 0;
  cuda::fence_operand(sums);
  for (int slice = tile.first_slice; slice < tile.last_slice; ++slice) {
    const int stage = reader.acquire();
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kStepsPerSlice; ++step) {
      mma(reader.left(stage), reader.right(stage), step, true);
    }
    cuda::wgmma_commit();
    cuda::wgmma_wait<1>();
    if (slice > tile.first_slice) reader.release(previous);
    previous = stage;
  }
  cuda::wgmma_wait<0>();
  cuda::fence_operand(sums);
  reader.release(previous);
}

/// Each kind of operand specializes this with a type `Sum`, uint32_t for int32 or float, and
/// `static void add_slices(block, reader, tile, Sum (&sums)[kVariant.width / 2])`, where the sums start at zero.
template <Variant kVariant>
struct Multiplier;

}  // namespace narrows::sm90
