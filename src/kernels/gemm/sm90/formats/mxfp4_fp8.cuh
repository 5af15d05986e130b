// MXFP4 × E4M3. Each group's power of two goes into the exponents of its upconverted codes, so promotion only adds.
#pragma once

#include "kernels/gemm/cuda/e2m1_convert.cuh"
#include "kernels/gemm/sm90/formats/converting_loop.cuh"
#include "kernels/gemm/sm90/formats/int4.cuh"

namespace narrows::gemm::sm90 {

template <KernelConfig kConfig>
struct MxFp4Converter {
  using Partial = float;

  const Cta<kConfig>& cta;

  __device__ __forceinline__ void convert(int stage, ConvertedKBlock& to) const {
    const bool gated = cta.is_gated();
    const auto* rows =
        reinterpret_cast<const uint32_t*>(cta.scales(stage)) + (gated ? cta.warp * 8 + cta.lane / 4 : cta.acc_row());
    const uint32_t shifts[2] = {rows[0], rows[gated ? kWarpgroupM : 8]};
    uint4 codes[2];
    read_k_block(cta, stage, gated, codes);
#pragma unroll
    for (int step = 0; step < kStepsPerKBlock; ++step) {
      to.operands[step] = e2m1_step_to_e4m3<cuda::RegisterOperand>(words_of_step(codes, step), shifts, step);
    }
  }

  static __device__ __forceinline__ float promote(float partial, float, float acc) { return acc + partial; }
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kMxFp4Fp8) struct Mainloop<kConfig> {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, float (&acc)[kConfig.block_n / 2]) {
    run_converting_loop(cta, pipeline, tile, MxFp4Converter<kConfig>{cta}, acc);
  }
};

}  // namespace narrows::gemm::sm90
