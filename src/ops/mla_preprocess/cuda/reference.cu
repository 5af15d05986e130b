#include "cuda/for_each.cuh"
#include "ops/mla_preprocess/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceGemmF16&);
