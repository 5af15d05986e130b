// Sparse MLA's kernels, and the entry point with a choice among them.
#pragma once

#include "narrows/sparse_mla.h"
#include "ops/sparse_mla/params.h"
#include "runtime/device_call.h"

namespace narrows {

using SparseMlaKernel = void (*)(const DeviceCall& call, const SparseMlaParams& params);

void reference_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);  // On either device.
void cpu_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);
void sm90_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);

void sparse_mla_with(SparseMlaKernel kernel, const Context& context, const SparseMlaArguments& arguments,
                     const SparseMlaResult& result);

}  // namespace narrows
