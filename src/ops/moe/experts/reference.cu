#include "cuda/for_each.cuh"
#include "ops/moe/experts/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ProjectPair&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ActivatePair&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::CombinePairs&);
