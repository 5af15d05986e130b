// The producer that gathers a grouped GEMM's tokens with cp.async, into the swizzle that TMA would give.
#pragma once

#include "cuda/cp_async.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/kernel.cuh"

namespace narrows::gemm::sm90 {

/// One thread's copies of one tile. Eight lanes copy one token's K block, so the gathering warps copy four rows each
/// in a step. For each batch of eight steps, each of the eight lanes holds one step's source row, and shuffles it to
/// the others.
///
/// Arithmetic instructions issue slowly while WGMMAs run, which delays the refill of a stage. So each cp.async takes
/// one IMAD for its address, and whole batches have no predicates.
template <KernelConfig kConfig>
class TokenGather {
 public:
  __device__ __forceinline__ TokenGather(const Cta<kConfig>& cta, int warp, const Tile& tile)
      : cta_(cta), chunk_(cta.lane & 7), first_row_(4 * warp + (cta.lane >> 3)), tokens_(tile.tokens) {
    const auto source = [&](int row) { return cta.source_of(tile.token + smaller(row + own_row(), tokens_ - 1)); };
#pragma unroll
    for (int batch = 0; batch < kWholeBatches; ++batch) sources_[batch] = source(batch * kBatchRows);
    last_sources_ = source(last_batch_row());
  }

  __device__ __forceinline__ void copy(int k_block, const StageTarget& to) const {
    const GemmParams& params = cta_.params();
    const Copies copies = {params.a + k_block * kConfig.token_row_bytes() + chunk_ * 16,
                           to.operand + first_row_ * kBlockK + (chunk_ ^ first_row_) * 16};
    const auto copy_scale = [&](int row, uint32_t source) {
      if constexpr (kConfig.traits.block_scaled) {
        cuda::cp_async_if<4>(row + own_row() < tokens_, to.scales + (row + own_row()) * 4,
                             params.a_scale + k_block * params.a_scale_block_stride + source);
      }
    };
#pragma unroll
    for (int batch = 0; batch < kWholeBatches; ++batch) {
      if (tokens_ < (batch + 1) * kBatchRows) break;
      copy_steps<kSteps>(copies, batch * kBatchRows, sources_[batch], 0);
      copy_scale(batch * kBatchRows, sources_[batch]);
    }
    // A stage's tokens are a multiple of kChunkN, so it has room for the last token's duplicates.
    const int first = last_batch_row();
#pragma unroll 1
    for (int step = 0; first + step * kStepRows < tokens_; step += kChunkN / kStepRows) {
      copy_steps<kChunkN / kStepRows>(copies, first + step * kStepRows, last_sources_, step);
    }
    copy_scale(first, last_sources_);
  }

 private:
  static constexpr int kSteps = 8;
  static constexpr int kStepRows = 4 * kGatherWarps<kConfig>;
  static constexpr int kBatchRows = kSteps * kStepRows;
  static constexpr int kWholeBatches = kConfig.tokens() / kBatchRows;

  /// This thread's chunk in the activations' row 0, and its place in the stage's first step.
  struct Copies {
    const uint8_t* from;
    uint32_t to;
  };

  __device__ int own_row() const { return chunk_ * kStepRows + first_row_; }
  __device__ int last_batch_row() const { return kWholeBatches == 0 ? 0 : tokens_ & -kBatchRows; }

  /// Copies kCount steps to the rows from `row` on, a multiple of eight.
  template <int kCount>
  __device__ __forceinline__ void copy_steps(const Copies& copies, int row, uint32_t sources, int first_step) const {
    uint32_t source_rows[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) source_rows[i] = __shfl_sync(cuda::kFullMask, sources, first_step + i, kSteps);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint8_t* from =
          cuda::row_address(copies.from, source_rows[i], static_cast<uint32_t>(cta_.params().a_stride));
      const uint32_t to = (copies.to ^ i * kStepRows % 8 * 16) + (row + i * kStepRows) * kBlockK;
#pragma unroll
      for (int box = 0; box < kConfig.traits.token_bytes; ++box) {
        cuda::cp_async_16(to + box * cta_.token_box_bytes(), from + box * kBlockK, true);
      }
    }
  }

  const Cta<kConfig>& cta_;
  int chunk_;
  int first_row_;
  int tokens_;
  uint32_t sources_[larger(kWholeBatches, 1)];
  uint32_t last_sources_;
};

/// `warp` is this warp's index among the kGatherWarps.
template <KernelConfig kConfig>
__device__ void gather_tokens(const Cta<kConfig>& cta, int warp) {
  PipelineProducer pipeline(cta, cta.tokens(0));
  cuda::pdl_wait();
  cta.for_each_tile([&](const Tile& tile) {
    const TokenGather gather(cta, warp, tile);
#pragma unroll 1
    for (int k_block = 0; k_block < tile.k_end; ++k_block) {
      const StageTarget to = pipeline.acquire();
      gather.copy(k_block, to);
      cuda::cp_async_mbarrier_arrive(to.full);
    }
    if (cta.stages_output_in_pipeline()) pipeline.acquire().full.arrive();
  });
  cuda::cp_async_wait_all();
}

}  // namespace narrows::gemm::sm90
