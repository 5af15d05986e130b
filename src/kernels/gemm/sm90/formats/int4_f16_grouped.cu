#include "kernels/gemm/sm90/formats/weight_only.cuh"
#include "kernels/gemm/sm90/grouped/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch_grouped<WeightFormat::kInt4F16>(const DeviceCall&, const GroupedGemmParams&, const Plan&,
                                                     const GroupedWork&);

}  // namespace narrows::gemm::sm90
