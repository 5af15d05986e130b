#include "kernels/gemm/sm90/formats/fp8_block.cuh"
#include "kernels/gemm/sm90/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch<WeightFormat::kFp8Block>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::gemm::sm90
