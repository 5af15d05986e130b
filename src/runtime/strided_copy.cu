#include "runtime/strided_copy.h"

#include "cuda/for_each.cuh"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::StridedCopy&);
