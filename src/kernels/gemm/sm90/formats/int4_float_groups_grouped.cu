#include "kernels/gemm/sm90/formats/int4_float_groups.cuh"
#include "kernels/gemm/sm90/grouped/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch_grouped<WeightFormat::kInt4FloatGroups>(const DeviceCall&, const GroupedGemmParams&, const Plan&,
                                                             const GroupedWork&);

}  // namespace narrows::gemm::sm90
