#include "kernels/gemm/sm90/formats/mxfp4_fp8.cuh"
#include "kernels/gemm/sm90/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch<WeightFormat::kMxFp4Fp8>(const DeviceCall&, const GemmParams&, const Plan&);

}  // namespace narrows::gemm::sm90
