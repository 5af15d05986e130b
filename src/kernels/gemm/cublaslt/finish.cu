#include "cuda/for_each.cuh"
#include "kernels/gemm/cublaslt/finish.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::gemm::cublaslt::FinishElement&);
