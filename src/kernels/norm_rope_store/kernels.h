// The kernels of norm_rope_store, and the choice among them.
#pragma once

#include "core/check.h"
#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/params.h"
#include "runtime/device_call.h"

namespace narrows {

/// Runs an entry of the kernel table, as run_kernel does.
void norm_rope_store(const Check& check, const DeviceCall& call, const NormRopeStoreParams& params,
                     std::string_view preferred = {});

/// Why the vectorized kernel of the call's device cannot serve it, or an empty view.
std::string_view vector_kernel_unsupported_reason(const DeviceCall& call, const NormRopeStoreParams& params);

template <cpu::Isa kIsa>
void norm_rope_store_cpu(const Context& context, const NormRopeStoreParams& params);
void norm_rope_store_cuda(const DeviceCall& call, const NormRopeStoreParams& params);
void rope_neox_cuda(const DeviceCall& call, const NormRopeStoreParams& params);
std::string_view rope_neox_cuda_unsupported_reason(const DeviceCall& call, const NormRopeStoreParams& params);

}  // namespace narrows
