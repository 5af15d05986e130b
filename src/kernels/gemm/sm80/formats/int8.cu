#include "kernels/gemm/sm80/formats/plain.cuh"
#include "kernels/gemm/sm80/kernel.cuh"

namespace narrows::gemm::sm80 {

template void launch<WeightFormat::kInt8>(const Arguments&, void*);

}  // namespace narrows::gemm::sm80
