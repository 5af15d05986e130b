// The GEMM's kernel table, which linear, scaled_mm and mla_preprocess share.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kernels/gemm/prefetch.h"
#include "runtime/kernel_table.h"

namespace narrows {

using GemmKernel = Kernel<GemmParams>;

/// The context's choice, or else the environment's.
GemmBackend wanted_gemm_backend(const Context& context);

/// Runs the GEMM that is the kernel of the operator check.op(). Fails through `check` if the entry that the context
/// forces, or its GEMM back end, cannot serve the call.
void run_gemm(const Check& check, const DeviceCall& call, const GemmParams& params);

/// As run_gemm, for params with quantizes_a. Returns false, and runs nothing, if a quantizer should come first.
bool try_quantizing_gemm(const Check& check, const DeviceCall& call, const GemmParams& params);

/// For an operator with a table of its own, in which a GEMM is one step. The GEMM back end steers the choice for
/// quantized weights. It depends on no address in `params` but that of the output.
const GemmKernel& select_inner_gemm(const Check& check, const DeviceCall& call, const GemmParams& params);

/// What the kernel before this GEMM of a packed weight should prefetch, which may be nothing. It reads no activations.
WeightPrefetch plan_weight_prefetch(const DeviceCall& call, const GemmParams& params);

/// The CPU kernel for several GEMMs of one format and one K, which share the threads.
void run_cpu_gemms(const DeviceCall& call, std::span<const GemmParams> gemms);

// The entries' functions.
namespace gemm {

std::string_view reference_unsupported_reason(const DeviceCall& call, const GemmParams& params);
void run_reference(const DeviceCall& call, const GemmParams& params);

std::string_view cpu_unsupported_reason(const DeviceCall& call, const GemmParams& params);
std::string describe_cpu_kernel(const DeviceCall& call, const GemmParams& params);
void run_cpu(const DeviceCall& call, const GemmParams& params);

namespace gemv {
/// Whether it serves the call, and sooner than the GPU's tiled GEMM.
bool is_fastest(const DeviceCall& call, const GemmParams& params);
/// Whether it is quicker with quantizes_a than with a quantizer before it.
bool should_quantize(const GemmParams& params);
std::string_view unsupported_reason(const DeviceCall& call, const GemmParams& params);
std::string describe_kernel(const DeviceCall& call, const GemmParams& params);
void run(const DeviceCall& call, const GemmParams& params);
WeightPrefetch plan_prefetch(const DeviceCall& call, const GemmParams& params);
}  // namespace gemv

namespace sm80 {
std::string describe_kernel(const DeviceCall& call, const GemmParams& params);
void run(const DeviceCall& call, const GemmParams& params);
WeightPrefetch plan_prefetch(const DeviceCall& call, const GemmParams& params);
}  // namespace sm80

namespace sm90 {
std::string_view unsupported_reason(const DeviceCall& call, const GemmParams& params);
std::string describe_kernel(const DeviceCall& call, const GemmParams& params);
void run(const DeviceCall& call, const GemmParams& params);
WeightPrefetch plan_prefetch(const DeviceCall& call, const GemmParams& params);
}  // namespace sm90

namespace cublaslt {
std::string_view unsupported_reason(const DeviceCall& call, const GemmParams& params);
void run(const DeviceCall& call, const GemmParams& params);
}  // namespace cublaslt

}  // namespace gemm
}  // namespace narrows
