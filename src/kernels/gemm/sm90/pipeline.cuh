// The consumers' side of the shared memory pipeline, and the interface of a format's main loop.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/cta.cuh"

namespace narrows::gemm::sm90 {

/// WGMMA instructions along K in one stage.
inline constexpr int kStepsPerKBlock = kBlockK / cuda::kWgmmaK;

template <KernelConfig kConfig>
__device__ __forceinline__ void wait_for_stage(const Cta<kConfig>& cta, cuda::Mbarrier full, uint32_t phase) {
  full.wait(phase);
  // cp.async wrote gathered tokens through the generic proxy, and WGMMA reads through the async proxy.
  if (cta.gathers()) cuda::fence_proxy_async();
}

template <KernelConfig kConfig>
class PipelineConsumer {
 public:
  __device__ explicit PipelineConsumer(const Cta<kConfig>& cta)
      : cta_(cta),
        empty_{cuda::map_shared_rank(cta.empty_barrier(0).address,
                                     cta.multicast_rank() + (cta.lane & (cta.scheduler().multicast - 1)))} {}

  /// Waits until the next stage is full, and returns its index.
  __device__ __forceinline__ int wait() {
    const int stage = state.index;
    wait_for_stage(cta_, cta_.full_barrier(stage), state.phase);
    state.advance(cta_.layout().stages);
    return stage;
  }

  /// With multicast, both CTAs' producers write into the stage, so one lane signals each of them.
  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    if (cta_.lane < cta_.scheduler().multicast) empty_[2 * stage].arrive_remote();
  }

  /// This warpgroup's 64 rows of A, unless they come through registers.
  __device__ __forceinline__ cuda::SharedOperand a(int stage) const {
    const uint8_t* rows = kConfig.swap_ab ? cta_.weights(stage) : cta_.tokens(stage);
    return {cuda::shared_address(rows) + cta_.warp / 4 * kWarpgroupM * kBlockK};
  }

  __device__ __forceinline__ cuda::SharedOperand b(int stage, int first_row = 0) const {
    const uint8_t* rows = kConfig.swap_ab ? cta_.tokens(stage) : cta_.weights(stage);
    return {cuda::shared_address(rows) + first_row * kBlockK};
  }

  /// The next stage.
  cuda::PipelineState state;

 private:
  const Cta<kConfig>& cta_;
  cuda::Mbarrier empty_;
};

/// Advances a PipelineConsumer through one tile, keeping the stage's addresses in registers. It is for loops in which
/// the tensor cores would idle while those are recomputed.
template <KernelConfig kConfig>
class PipelineCursor {
 public:
  __device__ __forceinline__ PipelineCursor(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline)
      : cta_(cta), state_(pipeline.state), first_(addresses_of(0)), now_(addresses_of(state_.index)) {}

  __device__ __forceinline__ int stage() const { return state_.index; }
  __device__ __forceinline__ void wait() const { wait_for_stage(cta_, now_.full, state_.phase); }

  __device__ __forceinline__ void advance() {
    now_ = {now_.weights.after(cta_.stage_bytes()), now_.scales + cta_.layout().scale_bytes, now_.full[2]};
    if (++state_.index == cta_.layout().stages) {
      state_ = {0, state_.phase ^ 1};
      now_ = first_;
    }
  }

  __device__ __forceinline__ cuda::SharedDescriptor a() const {
    return now_.weights.after((kConfig.swap_ab ? 0 : kWeightBytes) + cta_.warp / 4 * kWarpgroupM * kBlockK);
  }
  __device__ __forceinline__ cuda::SharedDescriptor b(int first_row) const {
    return now_.weights.after((kConfig.swap_ab ? kWeightBytes : 0) + first_row * kBlockK);
  }
  __device__ __forceinline__ const float* scales() const {
    return reinterpret_cast<const float*>(cta_.memory + now_.scales);
  }

 private:
  static constexpr int kWeightBytes = Cta<kConfig>::kWeightBytes;

  struct Addresses {
    cuda::SharedDescriptor weights;
    int scales;
    cuda::Mbarrier full;
  };

  __device__ __forceinline__ Addresses addresses_of(int stage) const {
    return {cuda::SharedOperand{cuda::shared_address(cta_.weights(stage))}.packed(),
            static_cast<int>(cta_.scales(stage) - cta_.memory), cta_.full_barrier(stage)};
  }

  const Cta<kConfig>& cta_;
  cuda::PipelineState& state_;
  const Addresses first_;
  Addresses now_;
};

/// Whether a K loop with eight-bit weights releases a stage before it waits for the next. Experts' weights come from
/// DRAM, and hiding its latency needs a load in flight for every stage.
template <KernelConfig kConfig>
inline constexpr bool kReleasesEarly = kConfig.grouped;

/// The plain K loop: both operands come from shared memory, and one WGMMA group stays in flight unless kReleasesEarly.
/// `mma` takes the arguments that follow the accumulator in cuda::wgmma.
template <KernelConfig kConfig, class Accumulators, class Mma>
__device__ __forceinline__ void run_plain_k_loop(PipelineConsumer<kConfig>& pipeline, const Tile& tile,
                                                 Accumulators& acc, Mma mma) {
  [[maybe_unused]] int previous = 0;
  cuda::fence_operand(acc);
  for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
    const int stage = pipeline.wait();
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kStepsPerKBlock; ++step) {
      mma(pipeline.a(stage), pipeline.b(stage), step, true);
    }
    cuda::wgmma_commit();
    if constexpr (kReleasesEarly<kConfig>) {
      cuda::wgmma_wait<0>();
      pipeline.release(stage);
    } else {
      cuda::wgmma_wait<1>();
      if (k_block > tile.k_begin) pipeline.release(previous);
      previous = stage;
    }
  }
  cuda::wgmma_wait<0>();
  cuda::fence_operand(acc);
  if constexpr (!kReleasesEarly<kConfig>) pipeline.release(previous);
}

/// Each weight format specializes this with a type `Accum`, float or uint32_t (for int32), and with
/// `static void run_k_loop(cta, pipeline, tile, Accum (&acc)[kConfig.block_n / 2])`, where `acc` starts at zero.
template <KernelConfig kConfig>
struct Mainloop;

}  // namespace narrows::gemm::sm90
