// The kernels of norm_rope_store, and the choice among them.
#pragma once

#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/params.h"
#include "runtime/device_call.h"

namespace narrows {

void norm_rope_store(const DeviceCall& call, const NormRopeStoreParams& params);

/// Scalar code for either device.
void norm_rope_store_reference(const DeviceCall& call, const NormRopeStoreParams& params);

/// Whether the fast kernel of the call's device takes the job.
bool has_vector_kernel(const DeviceCall& call, const NormRopeStoreParams& params);

template <cpu::Isa kIsa>
void norm_rope_store_cpu(const Context& context, const NormRopeStoreParams& params);
void norm_rope_store_cuda(const DeviceCall& call, const NormRopeStoreParams& params);
/// norm_rope_store_cuda hands such jobs on.
bool is_plain_neox_rope(const NormRopeStoreParams& params);
void rope_neox_cuda(const DeviceCall& call, const NormRopeStoreParams& params);

}  // namespace narrows
