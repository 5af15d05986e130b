#include "kernels/gemm/sm80/formats/nibbles.cuh"
#include "kernels/gemm/sm80/kernel.cuh"

namespace narrows::gemm::sm80 {

template void launch<WeightFormat::kMxFp4Fp8>(const Arguments&, void*);

}  // namespace narrows::gemm::sm80
