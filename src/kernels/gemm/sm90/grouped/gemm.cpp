#include "kernels/gemm/sm90/grouped/plan.h"

namespace narrows::gemm::sm90 {

void run_grouped_gemm(const DeviceCall& call, const GroupedGemmParams& params, const ExpertTiling& tiling,
                      const GroupedWork& work) {
  const Plan plan = plan_grouped(params.gemm, call.gpu(), tiling);
  with_format(plan.kernel.format, [&](auto format) {
    constexpr WeightFormat kFormat = decltype(format)::value;
    if constexpr (!kPolicy<kFormat>.grouped.empty()) launch_grouped<kFormat>(call, params, plan, work);
  });
}

}  // namespace narrows::gemm::sm90
