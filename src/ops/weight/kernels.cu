#include "cuda/for_each.cuh"
#include "ops/weight/kernels.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::InspectRow&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::PackCodes&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::PackRowScales&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::UnpackRun&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::QuantizeInt4Row&);
