#include <algorithm>
#include <array>
#include <cstdlib>

#include "kernels/gemm/kernels.h"

namespace narrows {
namespace {

constexpr std::array<std::string_view, 4> kBackendNames = {"auto", "native", "cublaslt", "reference"};

GemmBackend parse_backend(std::string_view source, std::string_view name) {
  const auto* found = std::find(kBackendNames.begin(), kBackendNames.end(), name);
  if (found == kBackendNames.end()) {
    throw std::invalid_argument(concat(source, " must be auto, native, cublaslt or reference, got '", name, "'"));
  }
  return static_cast<GemmBackend>(found - kBackendNames.begin());
}

std::string format_name(const DeviceCall& /*call*/, const GemmParams& params) {
  return std::string(describe(params.b.format).name);
}

constexpr std::string_view kGemv = "cuda_gemv";

constexpr GemmKernel kKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, gemm::sm90::run, gemm::sm90::unsupported_reason, gemm::sm90::describe_kernel},
#endif
#if NARROWS_WITH_SM80
    {"sm80", Arch::kSm80, gemm::sm80::run, nullptr, gemm::sm80::describe_kernel},
#endif
#if NARROWS_WITH_CUDA
    {kGemv, Arch::kCuda, gemm::gemv::run, gemm::gemv::unsupported_reason, gemm::gemv::describe_kernel},
    {"cublaslt", Arch::kCuda, gemm::cublaslt::run, gemm::cublaslt::unsupported_reason, format_name},
#else
    {"cublaslt", Arch::kCuda, nullptr},  // So that asking for it gives the reason.
#endif
    {"cpu", Arch::kCpu, gemm::run_cpu, gemm::cpu_unsupported_reason, gemm::describe_cpu_kernel},
    {"reference", Arch::kAny, gemm::run_reference, gemm::reference_unsupported_reason, format_name},
};

/// The entry that the GEMM back end names, or an empty view for the default.
std::string_view backend_kernel(const Context& context) {
  const GemmBackend backend = wanted_gemm_backend(context);
  const bool names_an_entry = backend == GemmBackend::kCublasLt || backend == GemmBackend::kReference;
  return names_an_entry ? kBackendNames.at(static_cast<size_t>(backend)) : "";
}

bool prefers_gemv(const DeviceCall& call, const GemmParams& params) {
  if constexpr (NARROWS_WITH_CUDA) return gemm::gemv::is_fastest(call, params);
  return false;
}

/// The entry to take unless one is forced, or an empty view for the first that serves the call.
std::string_view preferred_kernel(const DeviceCall& call, const GemmParams& params) {
  const std::string_view named = backend_kernel(call.context());
  return named.empty() && prefers_gemv(call, params) ? kGemv : named;
}

}  // namespace

GemmBackend wanted_gemm_backend(const Context& context) {
  if (context.gemm_backend) return *context.gemm_backend;
  const char* name = std::getenv("NARROWS_GEMM");
  return name == nullptr || *name == '\0' ? GemmBackend::kAuto : parse_backend("NARROWS_GEMM", name);
}

GemmBackend parse_gemm_backend(std::string_view name) { return parse_backend("the GEMM back end", name); }

void run_gemm(const Check& check, const DeviceCall& call, const GemmParams& params) {
  run_kernel(check, kKernels, call, params, preferred_kernel(call, params));
}

bool try_quantizing_gemm(const Check& check, const DeviceCall& call, const GemmParams& params) {
  if constexpr (NARROWS_WITH_CUDA) {
    if (!gemm::gemv::should_quantize(params)) return false;
    const std::string_view forced = forced_kernel(call.context(), check.op());
    const bool takes_gemv = forced.empty() ? preferred_kernel(call, params) == kGemv
                                           : forced == kGemv && gemm::gemv::unsupported_reason(call, params).empty();
    if (takes_gemv) run_kernel(check, kKernels, call, params, kGemv);
    return takes_gemv;
  }
  return false;
}

WeightPrefetch plan_weight_prefetch(const DeviceCall& call, const GemmParams& params) {
  if constexpr (NARROWS_WITH_CUDA) {
    if (prefers_gemv(call, params)) return gemm::gemv::plan_prefetch(call, params);
  }
  if constexpr (NARROWS_WITH_SM90) {
    if (arch_mismatch(call, Arch::kSm90).empty() && gemm::sm90::unsupported_reason(call, params).empty()) {
      return gemm::sm90::plan_prefetch(call, params);
    }
  }
  if constexpr (NARROWS_WITH_SM80) {
    if (arch_mismatch(call, Arch::kSm80).empty()) return gemm::sm80::plan_prefetch(call, params);
  }
  return {};
}

const GemmKernel& select_inner_gemm(const Check& check, const DeviceCall& call, const GemmParams& params) {
  const bool is_quantized = describe(params.b.format).weight_type.has_value();
  return find_kernel(check, kKernels, call, params, is_quantized ? preferred_kernel(call, params) : "");
}

}  // namespace narrows
