#include "kernels/gemm/sm80/formats/weight_only.cuh"
#include "kernels/gemm/sm80/kernel.cuh"

namespace narrows::gemm::sm80 {

template void launch<WeightFormat::kNvFp4>(const Arguments&, void*);

}  // namespace narrows::gemm::sm80
