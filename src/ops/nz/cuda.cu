#include "cuda/for_each.cuh"
#include "ops/nz/copy.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::NzCopy<32>&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::NzCopy<narrows::NzMatrices::kChunks>&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceNzCopy&);
