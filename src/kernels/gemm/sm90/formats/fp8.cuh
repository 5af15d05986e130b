// E4M3 × E4M3. FP8 WGMMA accumulates with too few mantissa bits for a long K, so its partial accumulator is promoted to
// float32 on the CUDA cores, as DeepGEMM does. The two loops differ in how they keep the tensor cores busy meanwhile.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/ping_pong.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

/// At block_n = 256 there are registers for only half of the partial accumulator, so the tile is split along N.
template <KernelConfig kConfig>
inline constexpr int kNParts = kConfig.block_n > 192 ? 2 : 1;
template <KernelConfig kConfig>
inline constexpr int kPartialRegisters = kConfig.block_n / 2 / kNParts<kConfig>;

/// Issues one K block's WGMMAs as one group.
template <int kRegisters, class Operand>
__device__ __forceinline__ void multiply_k_block(float (&partial_acc)[kRegisters], Operand a, Operand b,
                                                 bool accumulate = false) {
  cuda::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kStepsPerKBlock; ++step) cuda::wgmma(partial_acc, a, b, step, accumulate || step > 0);
  cuda::wgmma_commit();
}

/// The loop that promotes after every K block, for both FP8 formats. A `Promotion` is made for each tile, and has:
/// - `prepare(k_block, scales)`, which reads what it needs of the stage while the WGMMAs run;
/// - `promote(first, partial_acc, acc)`, which adds one N part to the accumulators from `first` on.
///
/// One warpgroup's WGMMAs last little longer than the other's promotion, so all other work overlaps its own WGMMAs.
template <KernelConfig kConfig, class Promotion>
struct PromotingMainloop {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    constexpr int kParts = kNParts<kConfig>;
    constexpr int kRegisters = kPartialRegisters<kConfig>;
    // Small tiles are bound by memory, and so should release a stage before they wait for the next.
    constexpr bool kIsSmall = kConfig.block_n <= 80;
    constexpr bool kWaitsAhead = !kIsSmall && !kReleasesEarly<kConfig>;
    constexpr int kUnroll = !kConfig.swap_ab && !kIsSmall ? 4 : kIsSmall && !kConfig.grouped ? 2 : 1;
    Promotion promotion(cta, tile);
    PipelineCursor cursor(cta, pipeline);
    float partial_acc[kRegisters] = {};
    if (kWaitsAhead) cursor.wait();
#pragma unroll(kUnroll)
    for (int remaining = tile.k_end - tile.k_begin; remaining > 0; --remaining) {
      const int stage = cursor.stage();
      if (!kWaitsAhead) cursor.wait();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        cuda::fence_operand(partial_acc);
        multiply_k_block(partial_acc, cursor.a(), cursor.b(part * 2 * kRegisters));
        if (part == 0) promotion.prepare(tile.k_end - remaining, cursor.scales());
        if (part == kParts - 1) {
          cursor.advance();
          if (kWaitsAhead && remaining > 1) cursor.wait();
        }
        cuda::wgmma_wait<0>();
        cuda::fence_operand(partial_acc);
        if (part == kParts - 1) pipeline.release(stage);
        promotion.promote(part * kRegisters, partial_acc, acc);
      }
    }
  }
};

/// Scales that span all of K are left to the epilogue.
template <KernelConfig kConfig>
struct UnscaledPromotion {
  __device__ UnscaledPromotion(const Cta<kConfig>&, const Tile&) {}
  __device__ void prepare(int, const float*) {}

  template <int kRegisters>
  __device__ __forceinline__ void promote(int first, const float (&partial_acc)[kRegisters], float* acc) {
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) acc[first + i] += partial_acc[i];
  }
};

/// Promotes after every second K block, with the warpgroups in ping-pong, so that the tensor cores never wait for a
/// promotion. With two N parts, their pairs of K blocks are staggered by one, so that no stage is held for long.
template <KernelConfig kConfig>
class PingPongLoop {
 public:
  __device__ __forceinline__ PingPongLoop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                          const Tile& tile, float (&partial_acc)[kPartialRegisters<kConfig>])
      : pipeline_(pipeline), ping_pong_(cta.warp), remaining_(tile.k_end - tile.k_begin), partial_acc_(partial_acc) {}

  __device__ __forceinline__ void run(float* acc) {
    if constexpr (kNParts<kConfig> == 1) {
#pragma unroll 1
      while (remaining_ > 0) {
        next_stage();
        remaining_ > 0 ? add_part<2>(0, acc) : add_part<1>(0, acc);
      }
    } else {
      next_stage();
#pragma unroll 1
      for (bool is_first = true;; is_first = false) {
        is_first ? add_part<1>(1, acc) : add_part<2>(1, acc);
        if (remaining_ == 0) {
          add_part<1>(0, acc);
          break;
        }
        add_part<2>(0, acc);
        if (remaining_ == 0) {
          add_part<1>(1, acc);
          break;
        }
      }
      pipeline_.release(stage_);
    }
  }

 private:
  static constexpr int kRegisters = kPartialRegisters<kConfig>;

  __device__ __forceinline__ void next_stage() {
    --remaining_;
    stage_ = pipeline_.wait();
  }

  /// Multiplies and promotes one N part over kKBlocks, from the current stage on. The last of them is then current.
  template <int kKBlocks>
  __device__ __forceinline__ void add_part(int part, float* acc) {
    const int first_stage = stage_;
    ping_pong_.wait();
    cuda::fence_operand(partial_acc_);
    multiply_k_block(partial_acc_, pipeline_.a(stage_), pipeline_.b(stage_, part * 2 * kRegisters));
    if constexpr (kKBlocks == 2) {
      next_stage();
      multiply_k_block(partial_acc_, pipeline_.a(stage_), pipeline_.b(stage_, part * 2 * kRegisters), true);
    }
    ping_pong_.arrive();
    if constexpr (kKBlocks == 2) {
      cuda::wgmma_wait<1>();
      pipeline_.release(first_stage);
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(partial_acc_);
    if constexpr (kNParts<kConfig> == 1) pipeline_.release(stage_);
    auto& own = reinterpret_cast<float(&)[kRegisters]>(acc[part * kRegisters]);
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) own[i] += partial_acc_[i];
    cuda::fence_operand(own);
  }

  PipelineConsumer<kConfig>& pipeline_;
  PingPongBarrier<(kConfig.block_n > 64)> ping_pong_;
  int remaining_;  // K blocks not yet waited for.
  int stage_ = 0;
  float (&partial_acc_)[kRegisters];
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kFp8) struct Mainloop<kConfig> {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    // Over two K blocks of positive terms, the WGMMA loses 2e-3 of the sum. Only bfloat16 output rounds as coarsely.
    if constexpr (!kConfig.swap_ab) {
      float partial_acc[kPartialRegisters<kConfig>] = {};
      if (cta.params().out_dtype == DType::kBFloat16) return PingPongLoop(cta, pipeline, tile, partial_acc).run(acc);
    }
    PromotingMainloop<kConfig, UnscaledPromotion<kConfig>>::run_k_loop(cta, pipeline, tile, acc);
  }
};

}  // namespace narrows::gemm::sm90
