// Prefetches the weights of the experts that the first pairs chose.
#pragma once

#include "cuda/weight_prefetch.cuh"
#include "ops/moe/experts/cuda/launch.h"

namespace narrows::moe {

/// The work of CTA `cta` of prefetch.ctas().
__device__ __forceinline__ void prefetch_experts(const MoeParams& params, const ExpertPrefetch& prefetch,
                                                 unsigned cta) {
  const int expert = params.routed_expert(cta % prefetch.pairs);
  if (expert >= 0) cuda::prefetch_weights(prefetch.first_expert, cta / prefetch.pairs, expert * prefetch.expert_bytes);
}

}  // namespace narrows::moe
