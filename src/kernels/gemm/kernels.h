// The matrix-product kernels, and the choice among them.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/check.h"
#include "kernels/gemm/params.h"
#include "runtime/device_call.h"

namespace narrows {

struct GemmKernel {
  /// Why it cannot serve the call, or an empty view. Like `name`, it looks at the sizes and types in `params`, and at
  /// whether bias and a_zero_point are null, but at no address.
  std::string_view (*refusal)(const DeviceCall& call, const GemmParams& params);
  std::string (*name)(const DeviceCall& call, const GemmParams& params);
  void (*run)(const DeviceCall& call, const GemmParams& params);
};

/// The refusal of a kernel that serves every call on its device.
inline std::string_view refuses_nothing(const DeviceCall& /*call*/, const GemmParams& /*params*/) { return {}; }

extern const GemmKernel kReferenceGemm;  // Scalar code for either device.
extern const GemmKernel kCpuGemm;
extern const GemmKernel kSm90Gemm;
extern const GemmKernel kCublasLtGemm;

/// kCpuGemm for one or more products of one kind and one depth, which share the threads.
void run_cpu_products(const DeviceCall& call, std::span<const GemmParams> products);

std::string_view gemm_kind_name(GemmKind kind);

/// The context's choice, or else the environment's.
GemmBackend wanted_gemm_backend(const Context& context);

/// Follows the context's back end. Fails through `check` if that one cannot serve the call.
const GemmKernel& select_gemm(const Check& check, const DeviceCall& call, const GemmParams& params);

}  // namespace narrows
