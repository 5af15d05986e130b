// 16-bit floats. A slice is 128 bytes of each row, like any other, and the tensor cores keep one float32 sum.
#include "cuda/sm90/wgmma_f16.cuh"
#include "kernels/gemm/sm90/main_loop.cuh"

namespace narrows::sm90 {

template <Variant kVariant>
requires(kVariant.kind == GemmKind::kHalves) struct Multiplier<kVariant> {
  using Sum = float;

  static __device__ __forceinline__ void add_slices(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                    const Tile& tile, Sum (&sums)[kVariant.width / 2]) {
    if (block.params().out_dtype == DType::kBFloat16) {
      add_to_one_sum(reader, tile, sums,
                     [&](auto... operands) { cuda::wgmma_f16<DType::kBFloat16>(sums, operands...); });
    } else {
      add_to_one_sum(reader, tile, sums,
                     [&](auto... operands) { cuda::wgmma_f16<DType::kFloat16>(sums, operands...); });
    }
  }
};

template void launch<GemmKind::kHalves>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::sm90
