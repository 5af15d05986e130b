#include "gemm/cpu/gemm.h"
#include "gemm/kernels.h"

namespace narrows {
namespace {

std::string name(const DeviceCall& /*call*/, const GemmParams& params) {
  return concat("native/", cpu::isa_name(cpu::current_isa()), "_", gemm_kind_name(params.kind()));
}

void run(const DeviceCall& call, const GemmParams& params) {
  cpu::with_current_isa([&](auto isa) {
    const CpuGemmPlan plan = plan_cpu_gemm<decltype(isa)::value>(call.context(), params);
    const Tensor scratch = call.scratch(DType::kUInt8, {plan.scratch_bytes});
    run_cpu_gemm<decltype(isa)::value>(call.context(), params, plan, static_cast<uint8_t*>(scratch.data));
  });
}

}  // namespace

const GemmKernel kCpuGemm = {refuses_nothing, name, run};

}  // namespace narrows
