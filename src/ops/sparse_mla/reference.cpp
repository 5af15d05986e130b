#include "ops/sparse_mla/reference.h"

#include "ops/sparse_mla/kernels.h"

namespace narrows {

void reference_sparse_mla(const DeviceCall& call, const SparseMlaParams& params) {
  const MlaProblem& problem = params.problem;
  const int64_t cost = (int64_t{problem.max_kv_tokens} + problem.max_compressed_tokens) * problem.dims;
  call.for_each_index(problem.rows * problem.heads * SparseMlaReference::kPerHead, cost, SparseMlaReference{params});
}

}  // namespace narrows
