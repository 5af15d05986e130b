// The row jobs around the down projection. The GPU has kernels for just these, which know what each never asks for.
#pragma once

#include "kernels/norm_rope_store/job.h"
#include "runtime/device_call.h"

namespace narrows {

/// What follows the down projection, each on its own columns of the result.
struct LowRankJobs {
  RowJob query;
  RowJob latent;
  RowJob rotary_key;
};

/// For jobs that have a fast kernel.
void quantize_hidden_sm90(const DeviceCall& call, const RowJob& job);
void run_low_rank_sm90(const DeviceCall& call, const LowRankJobs& jobs);

}  // namespace narrows
