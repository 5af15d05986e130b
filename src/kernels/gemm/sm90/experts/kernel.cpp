#include "kernels/gemm/sm90/experts/plan.h"
#include "kernels/gemm/sm90/launch.h"

namespace narrows::sm90 {

void multiply_groups(const DeviceCall& call, const ExpertParams& params, const Grouping& grouping,
                     const GroupedWork& work) {
  const Plan plan = plan_experts(params.product, call.gpu(), grouping);
  with_kind(plan.variant.kind, [&](auto kind) {
    // Experts are always quantized.
    if constexpr (decltype(kind)::value != GemmKind::kHalves)
      launch_experts<decltype(kind)::value>(call, params, plan, work);
  });
}

}  // namespace narrows::sm90
