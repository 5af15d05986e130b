#include "kernels/gemm/sm90/fp8_block.cuh"

namespace narrows::sm90 {

template void launch<GemmKind::kFp8Block>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::sm90
