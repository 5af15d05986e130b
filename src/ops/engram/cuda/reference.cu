#include "cuda/for_each.cuh"
#include "ops/engram/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceHash&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceLookup&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceGate&);
