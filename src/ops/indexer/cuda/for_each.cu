// The GPU instantiations of the loop bodies that run on either device.
#include "cuda/for_each.cuh"
#include "ops/indexer/reference.h"

namespace narrows::cuda {

template void launch_for_each(void*, int64_t, const IndexerPlanWriter&);
template void launch_for_each(void*, int64_t, const IndexerReference&);

}  // namespace narrows::cuda
