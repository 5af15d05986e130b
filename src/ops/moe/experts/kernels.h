// The kernels of fused_moe.
#pragma once

#include "narrows/moe.h"
#include "ops/moe/experts/params.h"
#include "runtime/device_call.h"

namespace narrows {

/// Scalar code for either device.
void fused_moe_reference(const DeviceCall& call, const FusedMoeArguments& arguments, const MoeParams& params);
void fused_moe_cpu(const DeviceCall& call, const FusedMoeArguments& arguments, const MoeParams& params);
void fused_moe_sm90(const DeviceCall& call, const FusedMoeArguments& arguments, const MoeParams& params);

}  // namespace narrows
