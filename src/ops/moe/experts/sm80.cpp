// fused_moe on the mma.sync grouped GEMM.
#include "kernels/gemm/sm80/launch.h"
#include "ops/moe/experts/cuda/chain.h"

namespace narrows {

void fused_moe_sm80(const DeviceCall& call, const MoeProblem& problem) {
  run_moe_chain(call, problem, {gemm::sm80::choose_tiling, gemm::sm80::run_grouped_gemm});
}

}  // namespace narrows
