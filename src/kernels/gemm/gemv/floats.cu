#include "kernels/gemm/gemv/kernel.cuh"

namespace narrows::gemm::gemv {

template void launch<2>(const Arguments&, void*);

}  // namespace narrows::gemm::gemv
