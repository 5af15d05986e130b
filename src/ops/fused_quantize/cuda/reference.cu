#include "cuda/for_each.cuh"
#include "ops/fused_quantize/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::NormalizeRow&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ActivateElement&);
