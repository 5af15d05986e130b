// The kernels of fused_moe.
#pragma once

#include <string_view>

#include "narrows/moe.h"
#include "ops/moe/experts/params.h"
#include "runtime/device_call.h"

namespace narrows {

struct MoeProblem {
  const FusedMoeArguments& arguments;
  MoeParams params;
};

void fused_moe_reference(const DeviceCall& call, const MoeProblem& problem);

std::string_view fused_moe_cpu_unsupported_reason(const DeviceCall& call, const MoeProblem& problem);
void fused_moe_cpu(const DeviceCall& call, const MoeProblem& problem);

std::string_view fused_moe_sm90_unsupported_reason(const DeviceCall& call, const MoeProblem& problem);
void fused_moe_sm90(const DeviceCall& call, const MoeProblem& problem);

}  // namespace narrows
