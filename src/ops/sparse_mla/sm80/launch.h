// The sm80 family's entry: the mma.sync kernel and then, if rows are split, the combine kernel.
#pragma once

#include "ops/sparse_mla/cuda/plan.h"
#include "runtime/device_call.h"

namespace narrows::mla::sm80 {

void run(const DeviceCall& call, const SparseMlaParams& params, const cuda::DeviceProps& gpu, const Division& division);

}  // namespace narrows::mla::sm80
