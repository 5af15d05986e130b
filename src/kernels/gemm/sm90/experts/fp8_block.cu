#include "kernels/gemm/sm90/experts/launch.cuh"
#include "kernels/gemm/sm90/fp8_block.cuh"

namespace narrows::sm90 {

template void launch_experts<GemmKind::kFp8Block>(const DeviceCall&, const ExpertParams&, const Plan&,
                                                  const GroupedWork&);

}  // namespace narrows::sm90
