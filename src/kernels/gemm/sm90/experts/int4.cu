#include "kernels/gemm/sm90/experts/launch.cuh"
#include "kernels/gemm/sm90/int4.cuh"

namespace narrows::sm90 {

template void launch_experts<GemmKind::kInt4>(const DeviceCall&, const ExpertParams&, const Plan&, const GroupedWork&);

}  // namespace narrows::sm90
