#include "cuda/for_each.cuh"
#include "ops/quantize/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ComputeGroupScale&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::EncodeByte&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::DecodeElement&);
