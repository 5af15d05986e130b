// The entries of sparse MLA's kernel table, which is in op.cpp.
#pragma once

#include "narrows/sparse_mla.h"
#include "ops/sparse_mla/params.h"
#include "runtime/device_call.h"

namespace narrows {

void cpu_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);
/// Exists only in a build with CUDA.
void sm90_sparse_mla(const DeviceCall& call, const SparseMlaParams& params);

/// Checks the arguments, and calls `run` with the kernels' parameters unless the call is empty. sparse_mla passes its
/// kernel table, and the tests pass split-KV plans that the cost model would not pick.
void with_sparse_mla_params(const Context& context, const SparseMlaArguments& arguments, const SparseMlaResult& result,
                            void (*run)(const DeviceCall& call, const SparseMlaParams& params));

}  // namespace narrows
