// An operator's kernels, and the choice among them.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "core/check.h"
#include "runtime/device_call.h"

namespace narrows {

/// Where a kernel can run.
enum class Arch {
  kAny,  // Either device: the scalar references.
  kCpu,
  kCuda,  // Any GPU.
  kSm80,  // Any GPU that has code of the mma.sync family, which Hopper has only as PTX.
  kSm90,  // Hopper only: WGMMA, TMA or clusters.
};

/// One entry of an operator's table, which is an array in the order of preference. The entries for a GPU stand under
/// `#if NARROWS_WITH_CUDA`, and those of a family under NARROWS_WITH_SM80 or NARROWS_WITH_SM90.
template <class Params>
struct Kernel {
  /// What users force it by: "sm90", "sm80", "cuda", "cpu" or "reference", with a suffix where a table has
  /// several of a kind.
  std::string_view name;
  Arch arch;
  void (*run)(const DeviceCall& call, const Params& params);
  /// Why it cannot serve the call, or an empty view. Null if it serves every call on its architecture.
  std::string_view (*unsupported_reason)(const DeviceCall& call, const Params& params) = nullptr;
  /// For which_kernel, in place of the name: the instantiation or the plan that this call would use.
  std::string (*describe)(const DeviceCall& call, const Params& params) = nullptr;
};

/// Why kernels for `arch` cannot run on the call's device, or an empty view.
std::string_view arch_mismatch(const DeviceCall& call, Arch arch);

/// The kernel that the context forces on `op`, or an empty view.
std::string_view forced_kernel(const Context& context, std::string_view op);

/// The result of which_kernel: the back end, a slash, and the description if there is one.
std::string kernel_label(std::string_view name, const std::string& description);

template <class Params>
std::string_view unsupported_reason(const Kernel<Params>& kernel, const DeviceCall& call, const Params& params) {
  const std::string_view mismatch = arch_mismatch(call, kernel.arch);
  return !mismatch.empty() || kernel.unsupported_reason == nullptr ? mismatch : kernel.unsupported_reason(call, params);
}

/// The kernel named `wanted`, or without a name the first that serves the call. Fails through `check` if there is none.
template <class Params, size_t kCount>
const Kernel<Params>& find_kernel(const Check& check, const Kernel<Params> (&table)[kCount], const DeviceCall& call,
                                  const Params& params, std::string_view wanted) {
  for (const Kernel<Params>& kernel : table) {
    if (!wanted.empty() && kernel.name != wanted) continue;
    const std::string_view reason = unsupported_reason(kernel, call, params);
    if (reason.empty()) return kernel;
    check.that(wanted.empty(), "the ", wanted, " kernel cannot serve this call: ", reason);
  }
  check.that(!wanted.empty(), "no kernel serves this call on this device");
  std::string names;
  for (const Kernel<Params>& kernel : table) names.append(names.empty() ? "" : ", ").append(kernel.name);
  check.fail("the forced kernel must be one of ", names, ", got '", wanted, "'");
}

/// The kernel that the context forces on the operator check.op(), or else find_kernel's for `preferred`.
template <class Params, size_t kCount>
const Kernel<Params>& select_kernel(const Check& check, const Kernel<Params> (&table)[kCount], const DeviceCall& call,
                                    const Params& params, std::string_view preferred = {}) {
  const std::string_view forced = forced_kernel(call.context(), check.op());
  return find_kernel(check, table, call, params, forced.empty() ? preferred : forced);
}

/// Runs what select_kernel picks. In a dry run, it only reports the choice.
template <class Params, size_t kCount>
void run_kernel(const Check& check, const Kernel<Params> (&table)[kCount], const DeviceCall& call, const Params& params,
                std::string_view preferred = {}) {
  const Kernel<Params>& kernel = select_kernel(check, table, call, params, preferred);
  KernelQuery* query = call.context().dry_run;
  if (query == nullptr) return kernel.run(call, params);
  if (query->op != check.op()) return;
  query->chosen = kernel_label(kernel.name, kernel.describe == nullptr ? "" : kernel.describe(call, params));
  query->available.clear();
  for (const Kernel<Params>& each : table) {
    if (query->lists_available && unsupported_reason(each, call, params).empty())
      query->available.emplace_back(each.name);
  }
}

}  // namespace narrows
