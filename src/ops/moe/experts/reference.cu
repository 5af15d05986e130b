#include "cuda/for_each.cuh"
#include "ops/moe/experts/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ProjectSlot&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ActivateSlot&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::SumSlots&);
