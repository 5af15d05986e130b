// Elementary functions, a vector at a time. Each is within a few units in the last place, and keeps NaN.
#pragma once

#include "core/activation.h"
#include "cpu/simd.h"

namespace narrows::cpu::NARROWS_ISA {

/// e^x, subnormal results, 0 and infinity included.
NARROWS_INLINE F32 exponential(F32 x) {
  constexpr float kUnitLastPlace = 0x1.8p23F;  // As in round_to_int.
  const F32 raised = x < -104.0F ? broadcast(-104.0F) : x;
  const F32 limited = raised > 89.0F ? broadcast(89.0F) : raised;
  // x = n · ln 2 + rest. The first part of ln 2 is so short that its product with n is exact.
  const F32 shifted = limited * 1.44269504F + kUnitLastPlace;
  const F32 n = shifted - kUnitLastPlace;
  const F32 rest = (limited - n * 0x1.62E4p-1F) - n * 0x1.7F7D1Cp-20F;
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  F32 series = broadcast(1.0F / 5040);
  NARROWS_UNROLL for (const float term : kTaylor) series = multiply_add(series, rest, broadcast(term));
  // 2^n takes two factors, since it need not be a normal number.
  const U32 exponent = bits_as<U32>(shifted) - bits_as<uint32_t>(kUnitLastPlace);
  const auto half = bits_as<U32>(bits_as<I32>(exponent) >> 1);
  return series * bits_as<F32>((half + 127U) << 23) * bits_as<F32>((exponent - half + 127U) << 23);
}

NARROWS_INLINE F32 sigmoid(F32 x) { return 1.0F / (1.0F + exponential(-x)); }

NARROWS_INLINE F32 gated_activation(const GatedActivation& activation, F32 gate, F32 up) {
  const F32 limit = broadcast(activation.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : (up < -limit ? -limit : up);
  if (activation.function == Activation::kSilu) return gate * sigmoid(gate) * up;
  if (activation.function == Activation::kGeluTanh) return gate * sigmoid(GatedActivation::gelu_tanh_logit(gate)) * up;
  if (activation.function == Activation::kSwigluOai) return gate * sigmoid(kSwigluOaiSlope * gate) * (up + 1.0F);
  const F32 t = 1.0F / (1.0F + GatedActivation::kTailSlope * (gate < 0.0F ? -gate : gate));
  const F32 tail = GatedActivation::normal_tail_factor(t) * exponential(-0.5F * gate * gate);
  return gate * (gate < 0.0F ? tail : 1.0F - tail) * up;
}

/// ln(1 + e^x), as max(x, 0) + 2 atanh(z) with z at most 1/3.
NARROWS_INLINE F32 softplus(F32 x) {
  const F32 small = exponential(x > 0.0F ? -x : x);
  const F32 twice_z = small / (1.0F + 0.5F * small);
  const F32 z_squared = 0.25F * twice_z * twice_z;
  F32 series = {};
  NARROWS_UNROLL for (int power = 15; power > 0; power -= 2) {
    series = multiply_add(series, z_squared, broadcast(1.0F / static_cast<float>(power)));
  }
  return (x > 0.0F ? x : F32{}) + twice_z * series;
}

}  // namespace narrows::cpu::NARROWS_ISA
