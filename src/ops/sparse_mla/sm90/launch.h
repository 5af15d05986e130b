// Launches the Hopper attention kernel. Each size of head block is compiled in a file of its own.
#pragma once

#include "ops/sparse_mla/cuda/combine.h"

namespace narrows::mla::sm90 {

template <int kHeads>
void launch_attention_for(const DeviceCall& call, const SparseMlaParams& params, const SplitKvPlan& plan,
                          const Partials& partials);

/// The attention kernel and then, if the plan splits rows, the combine kernel.
void run(const DeviceCall& call, const SparseMlaParams& params, const SplitKvPlan& plan);

}  // namespace narrows::mla::sm90
