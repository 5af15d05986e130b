// GatedActivation on the special function unit. Results are a few ulps off, and NaN propagates.
#pragma once

#include "core/activation.h"
#include "cuda/math.cuh"

namespace narrows::cuda {

template <Activation kFunction>
__device__ __forceinline__ float gated_activation(float gate, float up, float limit) {
  if constexpr (kFunction == Activation::kSilu) return swiglu(gate, up, limit);
  gate = min_nan(gate, limit);
  up = clamp_magnitude(up, limit);
  float probability;
  if constexpr (kFunction == Activation::kSwigluOai) {
    probability = fast_reciprocal(1 + fast_exp2(gate * (-kSwigluOaiSlope * kLog2E)));
    up += 1;
  } else if constexpr (kFunction == Activation::kGeluTanh) {
    probability = fast_reciprocal(1 + fast_exp2(GatedActivation::gelu_tanh_logit(gate) * -kLog2E));
  } else {
    const float t = fast_reciprocal(1 + GatedActivation::kTailSlope * fabsf(gate));
    const float tail = GatedActivation::normal_tail_factor(t) * fast_exp2(gate * gate * (-0.5F * kLog2E));
    probability = gate < 0 ? tail : 1 - tail;
  }
  return gate * probability * up;
}

/// Calls body(apply), where apply(gate, up) has no branch on the function.
template <class Body>
__device__ __forceinline__ void with_activation(const GatedActivation& activation, Body body) {
  const float limit = activation.limit;
  if (activation.function == Activation::kSilu) {
    body([limit](float gate, float up) { return gated_activation<Activation::kSilu>(gate, up, limit); });
  } else if (activation.function == Activation::kGelu) {
    body([limit](float gate, float up) { return gated_activation<Activation::kGelu>(gate, up, limit); });
  } else if (activation.function == Activation::kSwigluOai) {
    body([limit](float gate, float up) { return gated_activation<Activation::kSwigluOai>(gate, up, limit); });
  } else {
    body([limit](float gate, float up) { return gated_activation<Activation::kGeluTanh>(gate, up, limit); });
  }
}

}  // namespace narrows::cuda
