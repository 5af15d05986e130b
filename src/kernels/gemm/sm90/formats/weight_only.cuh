// Low-bit weights × 16-bit activations. The weights are operand A, from registers: each thread widens its own fragment
// of the stage and multiplies in the group scales, so one float32 accumulator runs over all of K.
#pragma once

#include "cuda/mma_sync.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/weight_fragments.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

template <KernelConfig kConfig, template <DType> class GeneralWidener>
struct WeightOnlyMainloop {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    if (cta.params().a_dtype == DType::kBFloat16) {
      run<DType::kBFloat16>(cta, pipeline, tile, acc);
    } else {
      run<DType::kFloat16>(cta, pipeline, tile, acc);
    }
  }

 private:
  /// The quarters of a K block in one WGMMA group. Each group is widened while the one before it runs.
  static constexpr int kBatch = kConfig.grouped ? 1 : 2;

  /// Whether faster wideners get loops of their own. Wider tiles gain little, and the others have no registers for
  /// them.
  static constexpr bool kSpecializes =
      kConfig.block_n == 16 || (!kConfig.grouped && !kConfig.fits_two_ctas() && kConfig.block_n <= 96);

  template <class Widener>
  using Fragments = WeightFragments<Widener, kConfig.traits.group_scale_bytes>;

  template <class Widener>
  static __device__ __forceinline__ Fragments<Widener> fragments(const Cta<kConfig>& cta) {
    const bool gated = cta.is_gated();
    return {cta.params().b, {(gated ? 8 : 16) * cta.warp, cta.lane, cta.layout().scale_bytes, gated}};
  }

  template <DType kType>
  static __device__ __forceinline__ void run(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                             const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    const auto run_with = [&](auto widener) __attribute__((always_inline)) {
      using Widener = typename decltype(widener)::type;
      if constexpr (kConfig.block_n > 16) {
        run_wgmma<kType, Widener>(cta, pipeline, tile, acc);
      } else if (cta.token_end(tile) - tile.token > 8) {
        run_mma_sync<kType, Widener, 2>(cta, pipeline, tile, acc);
      } else {
        run_mma_sync<kType, Widener, 1>(cta, pipeline, tile, acc);
      }
      Fragments<Widener>::finish(acc);
    };
    if constexpr (kSpecializes) {
      with_fastest_widener<GeneralWidener<kType>>(cta.params().b, run_with);
    } else {
      run_with(std::type_identity<GeneralWidener<kType>>());
    }
  }

  /// A WGMMA with A in registers takes about 16 issue slots however small its N, which is more than mma.sync and
  /// ldmatrix take for kFragments times eight tokens. The results have the same bits.
  template <DType kType, class Widener, int kFragments>
  static __device__ __forceinline__ void run_mma_sync(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                      const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    auto weights = fragments<Widener>(cta);
    // This lane's row of ldmatrix in TMA's swizzle, for the even and the odd quarters.
    int even = cta.lane % 8 * cuda::kSwizzleBytes + (cta.lane / 8 ^ cta.lane % 8) * 16;
    int odd = even ^ 64;
    cuda::make_opaque(even), cuda::make_opaque(odd);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      weights.read(cta.weights(stage), cta.scales(stage));
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        const uint32_t box = cuda::shared_address(cta.tokens(stage)) + quarter / 2 * cta.token_box_bytes();
        uint32_t tokens[kFragments][4];
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          cuda::ldmatrix_x4(tokens[i], box + i * 8 * cuda::kSwizzleBytes + (quarter % 2 == 0 ? even : odd));
        }
        cuda::RegisterOperand operands[2];
        weights.widen(quarter, operands);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
#pragma unroll
          for (int i = 0; i < kFragments; ++i) {
            cuda::mma_m16n8k16<kType>(acc + 4 * i, operands[step].words, tokens[i] + 2 * step);
          }
        }
      }
      pipeline.release(stage);
    }
  }

  template <DType kType, class Widener>
  static __device__ __forceinline__ void run_wgmma(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                   const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    const auto unread = fragments<Widener>(cta);
    cuda::RegisterOperand operands[2][2 * kBatch];
    int previous = -1;
    cuda::fence_operand(acc);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      auto weights = unread;  // So that nothing of one K block stays in registers for the next.
      weights.read(cta.weights(stage), cta.scales(stage));
      const cuda::SharedDescriptor tokens = pipeline.b(stage).packed();
#pragma unroll
      for (int first = 0; first < kQuarters; first += kBatch) {
        cuda::RegisterOperand(&batch)[2 * kBatch] = operands[first / kBatch % 2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) weights.widen(first + i, batch + 2 * i);
#pragma unroll
        for (cuda::RegisterOperand& operand : batch) cuda::fence_operand(operand.words);
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i) {
          cuda::wgmma_f16<kType>(acc, batch[i], tokens.after(first / 2 * cta.token_box_bytes()), first % 2 * 2 + i);
        }
        cuda::wgmma_commit();
        cuda::wgmma_wait<1>();
        // ptxas serializes two WGMMA groups that lie in one basic block, so each but the last ends in this branch.
        // It is taken only after the first, since a stage's index is below 256, but the compiler cannot know that.
        if (first + kBatch < kQuarters && first == previous >> 8) pipeline.release(previous);
      }
      previous = stage;
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(acc);
    pipeline.release(previous);
  }
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kInt4F16) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, Int4Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kInt8F16) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, Int8Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kFp8F16) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, Fp8Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kNvFp4) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, NvFp4Widener> {
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kMxFp4) struct Mainloop<kConfig> : WeightOnlyMainloop<kConfig, MxFp4Widener> {
};

}  // namespace narrows::gemm::sm90
