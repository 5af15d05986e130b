// int8 × int8: one exact int32 accumulator runs over all of K.
#pragma once

#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kInt8) struct Mainloop<kConfig> {
  using Accum = uint32_t;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>&, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, Accum (&acc)[kConfig.block_n / 2]) {
    run_plain_k_loop(pipeline, tile, acc, [&](auto... operands) { cuda::wgmma(acc, operands...); });
  }
};

}  // namespace narrows::gemm::sm90
