#include "ops/sparse_mla/kernels.h"
#include "ops/sparse_mla/sm90/launch.h"

namespace narrows::mla_sm90 {

void run(const DeviceCall& call, const SparseMlaParams& params, const Division& division) {
  const int64_t splits = division.most_splits();
  const int64_t lines = params.work.rows * params.work.heads;
  Partials partials{.lines = static_cast<int>(lines)};
  Tensor scratch;
  if (splits > 1) {
    scratch = call.scratch(DType::kFloat32, {splits * lines * (kMlaValueDims + 1)});
    partials.out = static_cast<float*>(scratch.data);
    partials.lse = partials.out + splits * lines * kMlaValueDims;
  }
  const int size = division.group_size;
  const auto kernel = size == 8 ? attend<8> : size == 16 ? attend<16> : size == 32 ? attend<32> : attend<kWideHeads>;
  kernel(call, params, division, partials);
  if (splits > 1) merge_splits(call, params, division, partials);
}

}  // namespace narrows::mla_sm90

void narrows::sm90_sparse_mla(const DeviceCall& call, const SparseMlaParams& params) {
  mla_sm90::run(call, params, mla_sm90::choose_division(params, call.gpu()));
}
