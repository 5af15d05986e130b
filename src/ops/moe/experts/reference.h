// The definition of fused_moe, an element at a time. Each slot has a float32 row in every intermediate matrix.
#pragma once

#include <cmath>

#include "kernels/gemm/reference.h"
#include "ops/moe/experts/params.h"

namespace narrows {

struct ProjectSlot {
  MoeParams moe;
  ExpertParams projection;
  int64_t slots_per_input;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t slot = index / projection.product.n;
    if (const int expert = moe.expert(slot); expert >= 0) {
      ReferenceDot{projection.part(expert, slot / slots_per_input, 1, slot)}(index % projection.product.n);
    }
  }
};

/// Leaves each result in the place of its gate.
struct ActivateSlot {
  MoeParams moe;
  float* gate_up;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t slot = index / moe.intermediate;
    float* place = gate_up + index + slot * moe.intermediate;
    if (moe.expert(slot) < 0) {
      *place = 0;
      return;
    }
    const float gate = smaller(*place, moe.limit);
    *place = gate / (1 + expf(-gate)) * clamped(place[moe.intermediate], -moe.limit, moe.limit);
  }
};

struct SumSlots {
  MoeParams moe;
  const float* results;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t token = index / moe.hidden;
    float sum = 0;
    for (int64_t slot = token * moe.top_k; slot < (token + 1) * moe.top_k; ++slot) {
      if (moe.expert(slot) >= 0) sum += moe.weight(slot) * results[slot * moe.hidden + index % moe.hidden];
    }
    store_float(moe.out, moe.dtype, index, sum);
  }
};

}  // namespace narrows
