// The fast kernels of hc_pre and hc_post.
#pragma once

#include "cpu/dispatch.h"
#include "ops/hyper_connections/params.h"
#include "runtime/device_call.h"

namespace narrows {

template <cpu::Isa kIsa>
void hc_pre_cpu(const Context& context, const HcPreParams& params);
template <cpu::Isa kIsa>
void hc_post_cpu(const Context& context, const HcPostParams& params);

/// These hand what their kernels cannot do to the reference, on the GPU.
void hc_pre_cuda(const DeviceCall& call, const HcPreParams& params);
void hc_post_cuda(const DeviceCall& call, const HcPostParams& params);

/// For four streams and an aligned `hidden`. Returns false, having done nothing, where two kernels are the better way.
bool try_hc_pre_in_one_pass(const DeviceCall& call, const HcPreParams& params);

}  // namespace narrows
