// A shorter kernel for the inputs of `linear`.
#pragma once

#include "device/call.h"
#include "ops/quantize/params.h"

namespace narrows::sm90 {

/// Whether quantize_layer_input serves the call.
bool is_layer_input(const QuantizeParams& params);
void quantize_layer_input(const DeviceCall& call, const QuantizeParams& params);

}  // namespace narrows::sm90
