#include "runtime/kernel_table.h"

#include "cpu/dispatch.h"

namespace narrows {

std::string_view arch_mismatch(const DeviceCall& call, Arch arch) {
  if (arch == Arch::kAny) return {};
  if (arch == Arch::kCpu) return call.on_gpu() ? "the tensors are on a GPU" : "";
  if (!call.on_gpu()) return "the tensors are on the CPU";
  const cuda::DeviceProps& gpu = call.gpu();
  if (arch == Arch::kCuda || (arch == Arch::kSm90) == (gpu.family == cuda::GpuFamily::kSm90)) return {};
  if (arch == Arch::kSm90) return "it needs a Hopper GPU that uses the sm90 family";
  return cuda::built_code().runs(cuda::GpuFamily::kSm80, gpu.compute_capability)
             ? ""
             : "this build has no code of it for this GPU";
}

std::string_view forced_kernel(const Context& context, std::string_view op) {
  std::string_view name;
  for (const ForcedKernel& forced : context.forced_kernels) {
    if (forced.op == op) name = forced.kernel;
  }
  return name;
}

std::string kernel_label(std::string_view name, const std::string& description) {
  if (name == "reference" || name == "cublaslt") return concat(name, "/", description.empty() ? "scalar" : description);
  if (!description.empty()) return "native/" + description;
  return concat("native/", name == "cpu" ? cpu::isa_name(cpu::current_isa()) : name);
}

}  // namespace narrows
