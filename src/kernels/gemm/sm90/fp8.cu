#include "kernels/gemm/sm90/fp8.cuh"

namespace narrows::sm90 {

template void launch<GemmKind::kFp8>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::sm90
