// The entry to the Hopper kernels. Each kind is compiled in a file of its own.
#pragma once

#include "device/call.h"
#include "gemm/sm90/plan.h"

namespace narrows::sm90 {

template <GemmKind kKind>
void launch(const DeviceCall& call, const GemmParams& params, const Plan& plan);

}  // namespace narrows::sm90
