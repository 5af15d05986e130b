#include "cuda/for_each.cuh"
#include "ops/indexer/addressing.h"

namespace narrows::cuda {

template void launch_for_each(void*, int64_t, const PlanRow&);

}  // namespace narrows::cuda
