#include "kernels/gemm/sm90/formats/fp8.cuh"
#include "kernels/gemm/sm90/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch<WeightFormat::kFp8>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::gemm::sm90
