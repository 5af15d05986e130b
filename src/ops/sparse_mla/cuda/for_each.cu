// The GPU instantiations of the loop bodies that run on either device.
#include "cuda/for_each.cuh"
#include "ops/sparse_mla/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::MlaPlanWriter&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::SparseMlaReference&);
