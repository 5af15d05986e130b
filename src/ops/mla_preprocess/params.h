// The norm_rope_store passes around the down projection, which have specialized GPU kernels.
#pragma once

#include "kernels/norm_rope_store/params.h"
#include "runtime/device_call.h"

namespace narrows {

/// The passes after the down projection, each on its own columns of the result.
struct LowRankParams {
  NormRopeStoreParams query;
  NormRopeStoreParams latent;
  NormRopeStoreParams rotary_key;
};

/// No pass may have a vector_kernel_unsupported_reason.
void quantize_hidden_cuda(const DeviceCall& call, const NormRopeStoreParams& params);
void low_rank_cuda(const DeviceCall& call, const LowRankParams& params);

}  // namespace narrows
