#include "ops/indexer/reference.h"

#include "ops/indexer/kernels.h"

namespace narrows {

void reference_indexer(const DeviceCall& call, const IndexerParams& params) {
  const Tensor ranks = call.scratch(DType::kInt64, {params.rows, params.topk + params.num_candidates});
  call.fill_zero(ranks);
  call.for_each_on_host(params.rows, params.topk * params.heads * kHeadSize,
                        ReferenceRow{params, static_cast<SortKey*>(ranks.data)});
}

}  // namespace narrows
