// The kernels of quantize and dequantize. All give the same bits.
#pragma once

#include "cpu/dispatch.h"
#include "ops/quantize/params.h"
#include "runtime/device_call.h"

namespace narrows {

/// Scalar code for either device.
void quantize_reference(const DeviceCall& call, const QuantizeParams& params);
void dequantize_reference(const DeviceCall& call, const QuantizeParams& params);

/// The rest need at least one element, and !params.groups_share_bytes().
template <cpu::Isa kIsa>
void quantize_cpu(const Context& context, const QuantizeParams& params);
template <cpu::Isa kIsa>
void dequantize_cpu(const Context& context, const QuantizeParams& params);

void quantize_cuda(const DeviceCall& call, const QuantizeParams& params);
void dequantize_cuda(const DeviceCall& call, const QuantizeParams& params);

}  // namespace narrows
