#include "kernels/gemm/cpu/gemm.h"
#include "kernels/gemm/kernels.h"

namespace narrows {
namespace {

std::string name(const DeviceCall& /*call*/, const GemmParams& params) {
  return concat("native/", cpu::isa_name(cpu::current_isa()), "_", gemm_kind_name(params.kind()));
}

void run(const DeviceCall& call, const GemmParams& params) { run_cpu_products(call, {&params, 1}); }

}  // namespace

void run_cpu_products(const DeviceCall& call, std::span<const GemmParams> products) {
  const CpuProducts list = {products.data(), static_cast<int64_t>(products.size())};
  cpu::with_current_dot_isa([&](auto isa) {
    const CpuGemmPlan plan = plan_cpu_gemm<decltype(isa)::value>(call.context(), list);
    const Tensor scratch = call.scratch(DType::kUInt8, {plan.prepared_bytes + plan.workers * plan.worker_bytes});
    run_cpu_gemm<decltype(isa)::value>(call.context(), list, plan, static_cast<uint8_t*>(scratch.data));
  });
}

const GemmKernel kCpuGemm = {refuses_nothing, name, run};

}  // namespace narrows
