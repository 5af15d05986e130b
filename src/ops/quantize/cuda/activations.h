// A specialized kernel for the activations of `linear`.
#pragma once

#include "ops/quantize/params.h"
#include "runtime/device_call.h"

namespace narrows::cuda {

/// Whether quantize_activations serves the call.
bool has_activation_kernel(const QuantizeParams& params);
void quantize_activations(const DeviceCall& call, const QuantizeParams& params);

}  // namespace narrows::cuda
