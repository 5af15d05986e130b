#include "ops/sparse_mla/reference.h"

#include "ops/sparse_mla/kernels.h"

namespace narrows {

void reference_sparse_mla(const DeviceCall& call, const SparseMlaParams& params) {
  const MlaWork& work = params.work;
  const int64_t cost = (int64_t{work.most_kv_terms} + work.most_compressed_terms) * work.dims;
  call.for_each_index(work.rows * work.heads * ReferenceSlice::kPerHead, cost, ReferenceSlice{params});
}

}  // namespace narrows
