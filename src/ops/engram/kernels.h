// The fast kernels of the Engram operators.
#pragma once

#include "cpu/dispatch.h"
#include "ops/engram/params.h"
#include "runtime/device_call.h"

namespace narrows {

/// The table's rows have no gaps.
template <cpu::Isa kIsa>
void engram_lookup_cpu(const Context& context, const LookupParams& params);
template <cpu::Isa kIsa>
void engram_gate_cpu(const Context& context, const GateParams& params);

/// These hand what their kernels cannot do to the reference, on the GPU.
void engram_hash_cuda(const DeviceCall& call, const HashParams& params);
void engram_lookup_cuda(const DeviceCall& call, const LookupParams& params);
void engram_gate_cuda(const DeviceCall& call, const GateParams& params);

/// Where the current GPU sees a byte of host memory, or null unless that is pinned.
const void* pinned_address(const void* host);

}  // namespace narrows
