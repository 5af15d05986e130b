// 16-bit floats. A K block is 128 bytes of each row, as for codes, and one float32 accumulator runs over all of K.
#pragma once

#include "cuda/sm90/wgmma_f16.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace narrows::gemm::sm90 {

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kF16) struct Mainloop<kConfig> {
  using Accum = float;

  static __device__ __forceinline__ void run_k_loop(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                    const Tile& tile, Accum (&acc)[kConfig.block_n / 2]) {
    if (cta.params().out_dtype == DType::kBFloat16) {
      run_plain_k_loop(pipeline, tile, acc,
                       [&](auto... operands) { cuda::wgmma_f16<DType::kBFloat16>(acc, operands...); });
    } else {
      run_plain_k_loop(pipeline, tile, acc,
                       [&](auto... operands) { cuda::wgmma_f16<DType::kFloat16>(acc, operands...); });
    }
  }
};

}  // namespace narrows::gemm::sm90
