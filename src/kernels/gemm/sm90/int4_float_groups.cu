#include "kernels/gemm/sm90/int4.cuh"

namespace narrows::sm90 {

template void launch<GemmKind::kInt4FloatGroups>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::sm90
