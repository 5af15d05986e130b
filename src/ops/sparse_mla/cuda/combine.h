// The second step of split-KV attention, on any GPU.
#pragma once

#include "ops/sparse_mla/cuda/plan.h"
#include "runtime/device_call.h"

namespace narrows::mla {

/// The order of a partial result's dimensions. The WGMMA kernels leave them in that of their accumulators' registers.
enum class PartialOrder { kNatural, kWgmmaH64, kWgmmaSwapAb };

/// The results of each KV split, in scratch memory. A query is one head of one row, and has the index row × heads +
/// head. A row with a single split bypasses these buffers.
struct Partials {
  /// [splits, queries, kMlaValueDims], normalized.
  float* out = nullptr;
  /// [splits, queries]. The first split includes the sink.
  float* lse = nullptr;
  int queries = 0;
  PartialOrder order = PartialOrder::kNatural;
};

/// Writes `out` and `lse` of the rows that have several splits.
void combine_splits(const DeviceCall& call, const SparseMlaParams& params, const SplitKvPlan& plan,
                    const Partials& partials);

/// Calls launch_attention(partials) and then, if the plan splits rows, launches the combine kernel.
template <class Launch>
void run_split_kv(const DeviceCall& call, const SparseMlaParams& params, const SplitKvPlan& plan, PartialOrder order,
                  Launch launch_attention) {
  const int64_t splits = plan.max_splits();
  const int64_t queries = params.problem.rows * params.problem.heads;
  if (splits == 1) return launch_attention(Partials{});
  const Tensor scratch = call.scratch(DType::kFloat32, {splits * queries * (kMlaValueDims + 1)});
  auto* out = static_cast<float*>(scratch.data);
  const Partials partials{out, out + splits * queries * kMlaValueDims, static_cast<int>(queries), order};
  launch_attention(partials);
  combine_splits(call, params, plan, partials);
}

}  // namespace narrows::mla
