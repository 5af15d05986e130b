#include "kernels/gemm/sm80/formats/plain.cuh"
#include "kernels/gemm/sm80/kernel.cuh"

namespace narrows::gemm::sm80 {

template void launch<WeightFormat::kFp8Block>(const Arguments&, void*);

}  // namespace narrows::gemm::sm80
