// The parameters and kernels of read_cache. All kernels give the same values.
#pragma once

#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/params.h"
#include "runtime/device_call.h"

namespace narrows {

struct ReadParams {
  RowFormat format;  // Not tiled.
  Slots slots;
  int64_t rows = 0;
  int64_t columns = 0;
  uint8_t* out = nullptr;  // Contiguous, of format.float_dtype.
};

template <cpu::Isa kIsa>
void read_cache_cpu(const Context& context, const ReadParams& params);
void read_cache_cuda(const DeviceCall& call, const ReadParams& params);

}  // namespace narrows
