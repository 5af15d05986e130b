#include "cuda/device_props.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "core/check.h"

namespace narrows::cuda {
namespace {

constexpr int kAmpere = 80;
constexpr int kAda = 89;
constexpr int kHopper = 90;
constexpr int kRtx50 = 120;

std::string dotted(int compute_capability) { return concat(compute_capability / 10, ".", compute_capability % 10); }

GpuFamily choose_family(int compute_capability, const BuiltCode& code, std::string_view wanted) {
  const std::string gpu = "a GPU of compute capability " + dotted(compute_capability);
  if (compute_capability < kAmpere) {
    throw std::runtime_error(concat("narrows needs compute capability 8.0 or later, got ", gpu, "; use the CPU"));
  }
  if (!wanted.empty() && wanted != family_name(GpuFamily::kSm80) && wanted != family_name(GpuFamily::kSm90)) {
    throw std::runtime_error(concat("NARROWS_GPU_FAMILY must be sm80 or sm90, got '", wanted, "'"));
  }
  for (const GpuFamily family : {GpuFamily::kSm90, GpuFamily::kSm80}) {
    if ((wanted.empty() || wanted == family_name(family)) && code.runs(family, compute_capability)) return family;
  }
  if (!wanted.empty()) throw std::runtime_error(concat("this build of narrows has no ", wanted, " kernels for ", gpu));
  throw std::runtime_error(concat("this build of narrows has no kernels for ", gpu,
                                  "; build it with NARROWS_CUDA_ARCHITECTURES=", compute_capability));
}

DeviceProps with_limits_of(std::string_view name, DeviceProps real) {
  std::string names;
  for (const NamedGpu& gpu : kNamedGpus) {
    names.append(names.empty() ? "" : ", ").append(gpu.name);
    if (gpu.name != name) continue;
    if (gpu.props.shared_bytes > real.shared_bytes) {
      throw std::runtime_error(concat("NARROWS_GPU_PLANS=", name, " needs more shared memory than this GPU has"));
    }
    real.sm_count = gpu.props.sm_count;
    real.shared_bytes = gpu.props.shared_bytes;
    real.has_fp8_mma_sync = gpu.props.has_fp8_mma_sync;
    return real;
  }
  throw std::runtime_error(concat("NARROWS_GPU_PLANS must be one of ", names, ", got '", name, "'"));
}

}  // namespace

bool BuiltCode::runs(GpuFamily family, int compute_capability) const {
  if (family == GpuFamily::kSm90) return compute_capability == kHopper && std::ranges::count(cubins, kHopper) > 0;
  // Machine code runs on later GPUs of its major version, and PTX on all later ones.
  const auto cubin_runs = [&](int built) {
    return built != kHopper && built / 10 == compute_capability / 10 && built <= compute_capability;
  };
  return std::ranges::any_of(cubins, cubin_runs) ||
         std::ranges::any_of(ptx, [&](int built) { return built <= compute_capability; });
}

BuiltCode built_code() {
  static const std::initializer_list<int> cubins = {NARROWS_CUBINS};
  static const std::initializer_list<int> ptx = {NARROWS_PTX};
  return {cubins, ptx};
}

DeviceProps choose_props(DeviceProps real, const BuiltCode& code, std::string_view family, std::string_view plans) {
  // Hopper's kernels count on Hopper's shared memory.
  if (!plans.empty() && family == family_name(GpuFamily::kSm90)) {
    throw std::runtime_error("NARROWS_GPU_PLANS is for the sm80 kernels, and NARROWS_GPU_FAMILY is sm90");
  }
  if (!plans.empty() && family.empty()) family = family_name(GpuFamily::kSm80);
  real.family = choose_family(real.compute_capability, code, family);
  // The data-centre GPUs after Ada take Hopper's PTX.
  real.has_fp8_mma_sync = real.compute_capability == kAda || real.compute_capability / 10 == kRtx50 / 10;
  return plans.empty() ? real : with_limits_of(plans, real);
}

std::string_view family_name(GpuFamily family) { return family == GpuFamily::kSm90 ? "sm90" : "sm80"; }

}  // namespace narrows::cuda
