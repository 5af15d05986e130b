#include "cuda/for_each.cuh"
#include "kernels/norm_rope_store/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceNormRopeStore&);
