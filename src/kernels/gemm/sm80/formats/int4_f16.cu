#include "kernels/gemm/sm80/formats/weight_only.cuh"
#include "kernels/gemm/sm80/kernel.cuh"

namespace narrows::gemm::sm80 {

template void launch<WeightFormat::kInt4F16>(const Arguments&, void*);

}  // namespace narrows::gemm::sm80
