// int4 × int8. The weights are operand A, from registers: each thread reads its own fragment of the stage and
// upconverts it to int8. That also multiplies in the integer group scale, so one int32 accumulator runs over all of K.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/cuda/int4_convert.cuh"
#include "kernels/gemm/sm90/formats/thread_rows.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

/// The A fragment of one of a K block's four steps. `upper` and `lower` convert the thread's two rows.
__device__ __forceinline__ cuda::RegisterOperand upconvert_step(const uint4 (&codes)[2], int step,
                                                                const Int4ToInt8& upper, const Int4ToInt8& lower) {
  auto operand = upconvert<cuda::RegisterOperand>(words_of_step(codes, step), upper, lower);
  cuda::fence_operand(operand.words);
  return operand;
}

/// Calls Loop::run<steps>, where a scale group spans `steps` of a K block's steps.
template <class Loop, KernelConfig kConfig, class Accumulators>
__device__ __forceinline__ void dispatch_group_size(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, Accumulators& acc) {
  const int64_t group_size = cta.params().b.group_size;
  if (group_size == 32) {
    Loop::template run<1>(cta, pipeline, tile, acc);
  } else if (group_size == 64) {
    Loop::template run<2>(cta, pipeline, tile, acc);
  } else {
    Loop::template run<kStepsPerKBlock>(cta, pipeline, tile, acc);
  }
}

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kInt4) struct Mainloop<kConfig> {
  using Accum = uint32_t;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, Accum (&acc)[kConfig.block_n / 2]) {
    if constexpr (kConfig.grouped) {
      // With three loops for each of several dynamic Ns, ptxas would serialize the WGMMAs.
      run<0>(cta, pipeline, tile, acc);
    } else {
      dispatch_group_size<Mainloop>(cta, pipeline, tile, acc);
    }
  }

  /// kGroupSteps = 0 leaves the group size to run time.
  template <int kGroupSteps>
  static __device__ __forceinline__ void run(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                             const Tile& tile, Accum (&acc)[kConfig.block_n / 2]) {
    const int groups = kGroupSteps == 0 ? cta.layout().scale_bytes / kBlockM : kStepsPerKBlock / larger(kGroupSteps, 1);
    const bool per_channel = groups <= 1 && cta.layout().scale_bytes == 0;
    const ThreadRows<kConfig, int8_t> rows(cta);
    cuda::RegisterOperand operands[kStepsPerKBlock];
    int previous = 0;
    cuda::fence_operand(acc);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      uint4 codes[2];
      rows.read(stage, codes);
      const auto converter = [&](int step, int row) {
        return Int4ToInt8(per_channel ? 1 : rows.scale(stage, row, step * groups / kStepsPerKBlock, groups));
      };
      Int4ToInt8 upper;
      Int4ToInt8 lower;
      // Each half of a K block is converted while the WGMMAs of the half before it run.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int step = 2 * half; step < 2 * half + 2; ++step) {
          if (step == 0 || groups >= (step == 2 ? 2 : kStepsPerKBlock)) {  // A scale group starts.
            upper = converter(step, 0), lower = converter(step, 1);
          }
          operands[step] = upconvert_step(codes, step, upper, lower);
        }
        cuda::wgmma_fence();
        cuda::wgmma(acc, operands[2 * half], pipeline.b(stage), 2 * half, true);
        cuda::wgmma(acc, operands[2 * half + 1], pipeline.b(stage), 2 * half + 1, true);
        cuda::wgmma_commit();
        cuda::wgmma_wait<1>();
        if (half == 0 && k_block > tile.k_begin) pipeline.release(previous);
      }
      previous = stage;
    }
    cuda::wgmma_wait<0>();
    cuda::fence_operand(acc);
    pipeline.release(previous);
  }
};

}  // namespace narrows::gemm::sm90
