// The entry to the dense Hopper kernels. Each format's are compiled in a file of their own.
#pragma once

#include "kernels/gemm/sm90/plan.h"
#include "runtime/device_call.h"

namespace narrows::gemm::sm90 {

template <WeightFormat kFormat>
void launch(const DeviceCall& call, const GemmParams& params, const Plan& plan);

}  // namespace narrows::gemm::sm90
