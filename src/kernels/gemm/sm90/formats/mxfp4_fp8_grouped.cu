#include "kernels/gemm/sm90/formats/mxfp4_fp8.cuh"
#include "kernels/gemm/sm90/grouped/launch.cuh"

namespace narrows::gemm::sm90 {

template void launch_grouped<WeightFormat::kMxFp4Fp8>(const DeviceCall&, const GroupedGemmParams&, const Plan&,
                                                      const GroupedWork&);

}  // namespace narrows::gemm::sm90
