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

}  // namespace

GemmBackend wanted_gemm_backend(const Context& context) {
  if (context.gemm_backend) return *context.gemm_backend;
  const char* name = std::getenv("NARROWS_GEMM");
  return name == nullptr || *name == '\0' ? GemmBackend::kAuto : parse_backend("NARROWS_GEMM", name);
}

GemmBackend parse_gemm_backend(std::string_view name) { return parse_backend("the GEMM back end", name); }

std::string_view gemm_kind_name(GemmKind kind) {
  constexpr std::array<std::string_view, 6> kNames = {"int8", "int4",      "int4_float_groups",
                                                      "fp8",  "fp8_block", "halves"};
  return kNames.at(static_cast<size_t>(kind));
}

const GemmKernel& select_gemm(const Check& check, const DeviceCall& call, [[maybe_unused]] const GemmParams& params) {
  const GemmBackend backend = wanted_gemm_backend(call.context());
  if (backend == GemmBackend::kReference) return kReferenceGemm;
  constexpr std::string_view kRefused = "the cublaslt back end cannot serve this call: ";
  if constexpr (kBuiltWithCuda) {
    if (call.on_gpu()) {
      if (backend != GemmBackend::kCublasLt) return kSm90Gemm;
      const std::string_view refusal = kCublasLtGemm.refusal(call, params);
      check.that(refusal.empty(), kRefused, refusal);
      return kCublasLtGemm;
    }
  }
  check.that(backend != GemmBackend::kCublasLt, kRefused, "the tensors are on the CPU");
  return kCpuGemm;
}

}  // namespace narrows
