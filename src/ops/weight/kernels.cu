#include "cuda/for_each.cuh"
#include "ops/weight/group_search.h"
#include "ops/weight/inspect_kernel.h"
#include "ops/weight/int4_search.h"
#include "ops/weight/pack_kernels.h"
#include "ops/weight/unpack_kernel.h"

template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::InspectRow&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::PackCodes&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::PackRowScales&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::UnpackRun&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::Int4RowScale&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::SearchInt4Group&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::UnbiasInt4Row&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::RowAmax&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::QuantizeGroup<narrows::CodeType::kInt4>&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::QuantizeGroup<narrows::CodeType::kInt8>&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::QuantizeGroup<narrows::CodeType::kMxFp4>&);
template void narrows::cuda::launch_for_each(void*, int64_t, const narrows::UnbiasGroupScales&);
