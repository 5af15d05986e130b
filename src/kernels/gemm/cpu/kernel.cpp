// The GEMM table's entry for the CPU.
#include "kernels/gemm/cpu/gemm.h"
#include "kernels/gemm/kernels.h"

namespace narrows {

void run_cpu_gemms(const DeviceCall& call, std::span<const GemmParams> gemms) {
  const CpuGemms list = {gemms.data(), static_cast<int64_t>(gemms.size())};
  cpu::with_current_dot_isa([&](auto isa) {
    const CpuGemmPlan plan = plan_cpu_gemm<decltype(isa)::value>(call.context(), list);
    const Tensor scratch = call.scratch(DType::kUInt8, {plan.prepared_bytes + plan.workers * plan.worker_bytes});
    run_cpu_gemm<decltype(isa)::value>(call.context(), list, plan, static_cast<uint8_t*>(scratch.data));
  });
}

namespace gemm {

std::string_view cpu_unsupported_reason(const DeviceCall& /*call*/, const GemmParams& params) {
  return has_microkernel<cpu::Isa::kPortable>(params.b.format) ? "" : "it has no microkernel for this weight format";
}

std::string describe_cpu_kernel(const DeviceCall& /*call*/, const GemmParams& params) {
  return concat(cpu::isa_name(cpu::current_isa()), "_", describe(params.b.format).name);
}

void run_cpu(const DeviceCall& call, const GemmParams& params) { run_cpu_gemms(call, {&params, 1}); }

}  // namespace gemm
}  // namespace narrows
