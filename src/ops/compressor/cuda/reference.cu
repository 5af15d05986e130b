#include "cuda/for_each.cuh"
#include "ops/compressor/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferencePool&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceStore&);
