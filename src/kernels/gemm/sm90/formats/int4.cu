#include "kernels/gemm/sm90/formats/int4.cuh"
#include "kernels/gemm/sm90/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch<WeightFormat::kInt4>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::gemm::sm90
