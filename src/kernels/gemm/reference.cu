#include "cuda/for_each.cuh"
#include "kernels/gemm/arrange_floats.h"
#include "kernels/gemm/reference.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ReferenceDot&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::ArrangeFloats&);
