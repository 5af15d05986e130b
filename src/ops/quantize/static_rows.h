// The parameters and kernels of detail::quantize_static_rows.
#pragma once

#include "narrows/detail/weight_prefetch.h"
#include "runtime/device_call.h"

namespace narrows {

struct StaticRowsParams {
  const Tensor& x;
  const float* scale_and_zero_point;
  const Tensor& codes;
  float* row_scales;
  const detail::WeightPrefetch& prefetch;
};

void quantize_static_rows_cuda(const DeviceCall& call, const StaticRowsParams& params);

}  // namespace narrows
