#include "kernels/gemm/sm90/formats/int4_float_groups.cuh"
#include "kernels/gemm/sm90/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch<WeightFormat::kInt4FloatGroups>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::gemm::sm90
