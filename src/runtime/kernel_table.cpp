#include "runtime/kernel_table.h"

#include "cpu/dispatch.h"

namespace narrows {

std::string_view arch_mismatch(const DeviceCall& call, Arch arch) {
  if (arch == Arch::kAny) return {};
  if (arch == Arch::kCpu) return call.on_gpu() ? "the tensors are on a GPU" : "";
  if (!call.on_gpu()) return "the tensors are on the CPU";
  return arch == Arch::kSm90 && call.gpu().compute_capability != 90 ? "it needs a Hopper GPU" : "";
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
