#include "kernels/gemm/sm90/formats/f16.cuh"
#include "kernels/gemm/sm90/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch<WeightFormat::kF16>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::gemm::sm90
