#include "kernels/gemm/sm90/int8.cuh"

namespace narrows::sm90 {

template void launch<GemmKind::kInt8>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::sm90
