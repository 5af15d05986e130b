// Launches Hopper's attention kernels. Each size of head block is compiled in a file of its own.
#pragma once

#include "ops/sparse_mla/cuda/combine.h"
#include "ops/sparse_mla/sm90/plan.h"

namespace narrows::mla::sm90 {

template <int kHeads>
void launch_attention_for(const DeviceCall& call, const SparseMlaParams& params, const Plan& plan,
                          const Partials& partials);

void run_mma_sync(const DeviceCall& call, const SparseMlaParams& params, const cuda::DeviceProps& gpu,
                  const Division& division);

void run(const DeviceCall& call, const SparseMlaParams& params, const cuda::DeviceProps& gpu, const Choice& choice);

}  // namespace narrows::mla::sm90
