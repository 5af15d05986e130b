#include "ops/indexer/reference.h"

#include "ops/indexer/kernels.h"

namespace narrows {

void reference_indexer(const DeviceCall& call, const IndexerParams& params) {
  const Tensor sort_keys = call.scratch(DType::kInt64, {params.rows, params.topk + params.num_candidates});
  call.fill_zero(sort_keys);
  call.for_each_on_host(params.rows, params.topk * params.heads * kHeadSize,
                        IndexerReference{params, static_cast<SortKey*>(sort_keys.data)});
}

}  // namespace narrows
