#include "cuda/for_each.cuh"
#include "ops/hyper_connections/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceGemm&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceCoefficients&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceCollapse&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferencePost&);
