// A shorter kernel for the inputs of `linear`.
#pragma once

#include "ops/quantize/params.h"
#include "runtime/device_call.h"

namespace narrows::sm90 {

/// Whether quantize_layer_input serves the call.
bool is_layer_input(const QuantizeParams& params);
void quantize_layer_input(const DeviceCall& call, const QuantizeParams& params);

}  // namespace narrows::sm90
