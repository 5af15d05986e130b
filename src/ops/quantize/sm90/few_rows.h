// A shorter kernel for the inputs of `linear` in decoding.
#pragma once

#include "device/call.h"
#include "ops/quantize/params.h"

namespace narrows::sm90 {

/// Whether quantize_few_rows serves the call.
bool has_few_rows(const QuantizeParams& params);
void quantize_few_rows(const DeviceCall& call, const QuantizeParams& params);

}  // namespace narrows::sm90
