#include "ops/moe/experts/reference.h"

#include "cuda/for_each.cuh"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ProjectSlot&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ActivateSlot&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::SumSlots&);
