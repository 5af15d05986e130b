// int8 × int8: the tensor cores keep one exact sum over all of K.
#include "gemm/sm90/main_loop.cuh"

namespace narrows::sm90 {

template <Variant kVariant>
requires(kVariant.kind == GemmKind::kInt8) struct Multiplier<kVariant> {
  using Sum = uint32_t;

  static __device__ __forceinline__ void add_slices(const Block<kVariant>&, StageReader<kVariant>& reader,
                                                    const Tile& tile, Sum (&sums)[kVariant.width / 2]) {
    int previous = 0;
    cuda::pin(sums);
    for (int slice = tile.first_slice; slice < tile.last_slice; ++slice) {
      const int stage = reader.acquire();
      cuda::begin_mma_batch();
#pragma unroll
      for (int step = 0; step < kStepsPerSlice; ++step) {
        cuda::mma(sums, reader.left(stage), reader.right(stage), step, true);
      }
      cuda::end_mma_batch();
      cuda::wait_for_mma<1>();
      if (slice > tile.first_slice) reader.release(previous);
      previous = stage;
    }
    cuda::wait_for_mma<0>();
    cuda::pin(sums);
    reader.release(previous);
  }
};

template void launch<GemmKind::kInt8>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::sm90
