// The definition of fused_moe, an element at a time. Each pair has a float32 row in every intermediate matrix.
#pragma once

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
    const int expert = moe.expert(pair_index);
    if (expert < 0) {
      *element = 0;
      return;
    }
    const int64_t column = index % moe.intermediate;
    const float weight = moe.input_weight(pair_index);
    *element =
        moe.activation(weight * *element + moe.gate_up_bias.at(expert, column),
                       weight * element[moe.intermediate] + moe.gate_up_bias.at(expert, moe.intermediate + column));
  }
};

struct CombinePairs {
  MoeParams moe;
  const float* results;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t token = index / moe.hidden;
    const int64_t column = index % moe.hidden;
    float sum = 0;
    for (int64_t pair_index = token * moe.top_k; pair_index < (token + 1) * moe.top_k; ++pair_index) {
      if (const int expert = moe.expert(pair_index); expert >= 0) {
        sum += moe.output_weight(pair_index) *
               (results[pair_index * moe.hidden + column] + moe.down_bias.at(expert, column));
      }
    }
    if (moe.has_output(token)) store_float(moe.out, moe.dtype, index, sum);
  }
};

}  // namespace narrows
