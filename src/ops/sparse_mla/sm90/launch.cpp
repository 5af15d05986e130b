#include "ops/sparse_mla/sm90/launch.h"

#include "ops/sparse_mla/kernels.h"

namespace narrows::mla::sm90 {

void run(const DeviceCall& call, const SparseMlaParams& params, const SplitKvPlan& plan) {
  const int64_t splits = plan.max_splits();
  const int64_t queries = params.problem.rows * params.problem.heads;
  Partials partials{.queries = static_cast<int>(queries)};
  Tensor scratch;
  if (splits > 1) {
    scratch = call.scratch(DType::kFloat32, {splits * queries * (kMlaValueDims + 1)});
    partials.out = static_cast<float*>(scratch.data);
    partials.lse = partials.out + splits * queries * kMlaValueDims;
  }
  const int size = plan.block_heads;
  const auto kernel = size == 8    ? launch_attention_for<8>
                      : size == 16 ? launch_attention_for<16>
                      : size == 32 ? launch_attention_for<32>
                                   : launch_attention_for<kMaxBlockHeads>;
  kernel(call, params, plan, partials);
  if (splits > 1) combine_splits(call, params, plan, partials);
}

}  // namespace narrows::mla::sm90

void narrows::sm90_sparse_mla(const DeviceCall& call, const SparseMlaParams& params) {
  mla::sm90::run(call, params, mla::choose_plan(params, call.gpu()));
}
