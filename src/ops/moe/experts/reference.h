// The definition of fused_moe, an element at a time. Each pair has a float32 row in every intermediate matrix.
#pragma once

#include <cmath>

#include "kernels/gemm/reference.h"
#include "ops/moe/experts/params.h"

namespace narrows {

struct ProjectPair {
  MoeParams moe;
  GroupedGemmParams projection;
  int64_t pairs_per_input;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t pair_index = index / projection.gemm.n;
    if (const int expert = moe.expert(pair_index); expert >= 0) {
      ReferenceDot{projection.of_expert(expert, pair_index / pairs_per_input, 1, pair_index)}(index %
                                                                                              projection.gemm.n);
    }
  }
};

/// Overwrites each gate with its result.
struct ActivatePair {
  MoeParams moe;
  float* gate_up;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t pair_index = index / moe.intermediate;
    float* element = gate_up + index + pair_index * moe.intermediate;
    if (moe.expert(pair_index) < 0) {
      *element = 0;
      return;
    }
    const float gate = smaller(*element, moe.limit);
    *element = gate / (1 + expf(-gate)) * clamped(element[moe.intermediate], -moe.limit, moe.limit);
  }
};

struct CombinePairs {
  MoeParams moe;
  const float* results;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t token = index / moe.hidden;
    float sum = 0;
    for (int64_t pair_index = token * moe.top_k; pair_index < (token + 1) * moe.top_k; ++pair_index) {
      if (moe.expert(pair_index) >= 0)
        sum += moe.weight(pair_index) * results[pair_index * moe.hidden + index % moe.hidden];
    }
    store_float(moe.out, moe.dtype, index, sum);
  }
};

}  // namespace narrows
