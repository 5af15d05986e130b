// int4 × int8 with float group scales: each group's exact int32 accumulator is promoted to float32 with its scale.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/formats/converting_loop.cuh"
#include "kernels/gemm/sm90/formats/int4.cuh"

namespace narrows::gemm::sm90 {

/// For run_converting_loop, with one group in a K block.
struct Int4GroupConverter {
  using Partial = uint32_t;

  static __device__ __forceinline__ void convert(const PackedKBlock& from, ConvertedKBlock& to) {
#pragma unroll
    for (int i = 0; i < 2; ++i) to.row_scales[i] = bits_float(from.scales[i]) / 16;
#pragma unroll
    for (int step = 0; step < kStepsPerKBlock; ++step) {
      to.operands[step] = upconvert_times_16<cuda::RegisterOperand>(words_of_step(from.codes, step));
    }
  }

  static __device__ __forceinline__ float promote(uint32_t partial, float scale, float acc) {
    return fmaf(static_cast<float>(static_cast<int32_t>(partial)), scale, acc);
  }
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kInt4FloatGroups) struct Mainloop<kConfig> {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, Accum (&acc)[kConfig.block_n / 2]) {
    if constexpr (kConfig.block_n <= kPolicy<kConfig.format>.small_groups_block_n) {
      dispatch_group_size<Mainloop>(cta, pipeline, tile, acc);
    } else {
      run<kStepsPerKBlock>(cta, pipeline, tile, acc);
    }
  }

  template <int kGroupSteps>
  static __device__ __forceinline__ void run(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                             const Tile& tile, Accum (&acc)[kConfig.block_n / 2]) {
    // With a dynamic N, the loops of all the sizes together would leave that loop too few registers.
    if constexpr (kGroupSteps == kStepsPerKBlock && !kConfig.grouped) {
      run_converting_loop<Int4GroupConverter>(cta, pipeline, tile, acc);
    } else {
      run_group_by_group<kGroupSteps>(cta, pipeline, tile, acc);
    }
  }

  template <int kGroupSteps>
  static __device__ __forceinline__ void run_group_by_group(const Cta<kConfig>& cta,
                                                            PipelineConsumer<kConfig>& pipeline, const Tile& tile,
                                                            Accum (&acc)[kConfig.block_n / 2]) {
    constexpr int kGroups = kStepsPerKBlock / kGroupSteps;
    const ThreadRows<kConfig, float> rows(cta);
    uint32_t partial_acc[kConfig.block_n / 2] = {};
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      uint4 codes[2];
      rows.read(stage, codes);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        cuda::RegisterOperand operands[kGroupSteps];
#pragma unroll
        for (int i = 0; i < kGroupSteps; ++i) {
          operands[i] = upconvert_step(codes, group * kGroupSteps + i, Int4ToInt8(), Int4ToInt8());
        }
        cuda::fence_operand(partial_acc);
        cuda::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kGroupSteps; ++i) {
          cuda::wgmma(partial_acc, operands[i], pipeline.b(stage), group * kGroupSteps + i, i > 0);
        }
        cuda::wgmma_commit();
        const float row_scales[2] = {rows.scale(stage, 0, group, kGroups), rows.scale(stage, 1, group, kGroups)};
        cuda::wgmma_wait<0>();
        cuda::fence_operand(partial_acc);
#pragma unroll
        for (int i = 0; i < kConfig.block_n / 2; ++i) {
          acc[i] = fmaf(static_cast<float>(static_cast<int32_t>(partial_acc[i])), row_scales[i / 2 % 2], acc[i]);
        }
      }
      pipeline.release(stage);
    }
  }
};

}  // namespace narrows::gemm::sm90
