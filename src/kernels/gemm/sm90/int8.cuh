// int8 × int8: the tensor cores keep one exact sum over all of K.
#pragma once

#include "cuda/sm90/wgmma.cuh"
#include "kernels/gemm/sm90/main_loop.cuh"

namespace narrows::sm90 {

template <Variant kVariant>
requires(kVariant.kind == GemmKind::kInt8) struct Multiplier<kVariant> {
  using Sum = uint32_t;

  static __device__ __forceinline__ void add_slices(const Block<kVariant>&, StageReader<kVariant>& reader,
                                                    const Tile& tile, Sum (&sums)[kVariant.width / 2]) {
    add_to_one_sum(reader, tile, sums, [&](auto... operands) { cuda::wgmma(sums, operands...); });
  }
};

}  // namespace narrows::sm90
