// FP8 with scales for whole rows, which wait for the epilogue.
#include "gemm/sm90/fp8.cuh"

namespace narrows::sm90 {

template <Variant kVariant>
struct PlainFold {
  __device__ PlainFold(const Block<kVariant>&, const Tile&) {}
  __device__ void prepare(int) {}
  __device__ void overlap() {}

  __device__ __forceinline__ void fold(int, int first, const float* partial, float* sums) {
#pragma unroll
    for (int i = 0; i < kFp8PartSums<kVariant>; ++i) sums[first + i] += partial[i];
  }
};

template <Variant kVariant>
requires(kVariant.kind == GemmKind::kFp8) struct Multiplier<kVariant> : Fp8Multiplier<kVariant, PlainFold<kVariant>> {
};

template void launch<GemmKind::kFp8>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::sm90
