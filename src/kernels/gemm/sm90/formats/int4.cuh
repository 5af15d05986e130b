// int4 × int8. The weights are operand A, from registers: each thread reads its own fragment of the stage and
// upconverts it to int8. That also multiplies in the integer group scale, so one int32 accumulator runs over all of K.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/int4_convert.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

/// A thread's codes for the K steps 2 · half and 2 · half + 1.
template <KernelConfig kConfig>
__device__ __forceinline__ uint4 read_codes(const Cta<kConfig>& cta, int stage, int half) {
  return reinterpret_cast<const uint4*>(cta.weights(stage))[(cta.warp * 2 + half) * cuda::kWarpSize + cta.lane];
}

/// The same with SwiGLU: a warp takes eight gate rows from the stage's first half, and their up rows from the second.
template <KernelConfig kConfig>
__device__ __forceinline__ uint4 read_gated_codes(const Cta<kConfig>& cta, int stage, int half) {
  const auto* codes = reinterpret_cast<const uint4*>(cta.weights(stage));
  const int index = (cta.warp / 2 * 2 + half) * cuda::kWarpSize + cta.lane;
  const uint4 gates = codes[index];
  const uint4 ups = codes[index + Cta<kConfig>::kWeightBytes / 2 / sizeof(uint4)];
  return cta.warp % 2 == 0 ? uint4{gates.x, ups.x, gates.z, ups.z} : uint4{gates.y, ups.y, gates.w, ups.w};
}

template <KernelConfig kConfig>
__device__ __forceinline__ void read_k_block(const Cta<kConfig>& cta, int stage, bool gated, uint4 (&codes)[2]) {
  if (gated) {
    codes[0] = read_gated_codes(cta, stage, 0), codes[1] = read_gated_codes(cta, stage, 1);
  } else {
    codes[0] = read_codes(cta, stage, 0), codes[1] = read_codes(cta, stage, 1);
  }
}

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
    const bool gated = cta.is_gated();
    const auto* scales =
        reinterpret_cast<const int8_t*>(cta.scales(0)) + (gated ? cta.warp * 8 + cta.lane / 4 : cta.acc_row());
    const int lower_row = gated ? kWarpgroupM : 8;
    cuda::RegisterOperand operands[kStepsPerKBlock];
    int previous = 0;
    cuda::fence_operand(acc);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      const int stage = pipeline.wait();
      uint4 codes[2];
      read_k_block(cta, stage, gated, codes);
      const auto converter = [&](int step, int row) {
        return Int4ToInt8(per_channel ? 1 : scales[(stage * groups + step * groups / kStepsPerKBlock) * kBlockM + row]);
      };
      Int4ToInt8 upper;
      Int4ToInt8 lower;
      // Each half of a K block is converted while the WGMMAs of the half before it run.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int step = 2 * half; step < 2 * half + 2; ++step) {
          if (step == 0 || groups >= (step == 2 ? 2 : kStepsPerKBlock)) {  // A scale group starts.
            upper = converter(step, 0), lower = converter(step, lower_row);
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
