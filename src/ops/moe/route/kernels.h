// The kernels of moe_route.
#pragma once

#include "cpu/dispatch.h"
#include "ops/moe/route/params.h"
#include "runtime/device_call.h"

namespace narrows {

void route_row_reference(const RouteParams& params, int64_t row);

template <cpu::Isa kIsa>
void route_row_cpu(const RouteParams& params, int64_t row);

void route_cuda(const DeviceCall& call, const RouteParams& params);

}  // namespace narrows
