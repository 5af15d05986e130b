// MXFP4 × E4M3. Each group's power of two goes into the exponents of its upconverted codes, so promotion only adds.
#pragma once

#include "kernels/gemm/cuda/e2m1_convert.cuh"
#include "kernels/gemm/cuda/int4_convert.cuh"
#include "kernels/gemm/sm90/formats/converting_loop.cuh"

namespace narrows::gemm::sm90 {

struct MxFp4Converter {
  using Partial = float;

  static __device__ __forceinline__ void convert(const PackedKBlock& from, ConvertedKBlock& to) {
#pragma unroll
    for (int step = 0; step < kStepsPerKBlock; ++step) {
      to.operands[step] = e2m1_step_to_e4m3<cuda::RegisterOperand>(words_of_step(from.codes, step), from.scales, step);
    }
  }

  static __device__ __forceinline__ float promote(float partial, float, float acc) { return acc + partial; }
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kMxFp4Fp8) struct Mainloop<kConfig> {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    run_converting_loop<MxFp4Converter>(cta, pipeline, tile, acc);
  }
};

}  // namespace narrows::gemm::sm90
