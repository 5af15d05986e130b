// The scalar definition of a gated activation, and the constants of its fast forms.
#pragma once

#include <cmath>
#include <optional>
#include <string_view>

#include "core/check.h"
#include "core/portable.h"
#include "narrows/activation.h"

namespace narrows {

inline constexpr float kSqrtHalf = 0.707106781F;
inline constexpr float kSwigluOaiSlope = 1.702F;

/// activation(min(gate, limit)) · clamp(up, -limit, limit), where kSwigluOai adds 1 to the second factor.
struct GatedActivation {
  Activation function = Activation::kSilu;
  float limit = INFINITY;

  /// `name` is that of the limit.
  static GatedActivation checked(const Check& check, Activation function, std::string_view name,
                                 std::optional<float> limit);

  NARROWS_INLINE float operator()(float gate, float up) const {
    gate = smaller(gate, limit);
    up = clamped(up, -limit, limit);
    if (function == Activation::kGelu) return 0.5F * gate * erfcf(-kSqrtHalf * gate) * up;
    if (function == Activation::kSwigluOai) return gate / (1 + expf(-kSwigluOaiSlope * gate)) * (up + 1);
    return gate / (1 + expf(function == Activation::kSilu ? -gate : -gelu_tanh_logit(gate))) * up;
  }

  /// (1 + tanh(u)) / 2 is the sigmoid of 2u, which this returns.
  template <class Value>
  static NARROWS_INLINE Value gelu_tanh_logit(Value x) {
    return x * (1.59576912F + 0.0713548163F * x * x);
  }

  /// The normal distribution's tail beyond |x| is this times exp(-x² / 2), within 1e-7, where t is
  /// 1 / (1 + kTailSlope · |x|). Abramowitz and Stegun, formula 26.2.17.
  static constexpr float kTailSlope = 0.2316419F;
  template <class Value>
  static NARROWS_INLINE Value normal_tail_factor(Value t) {
    return 0.39894228F * t *
           (0.31938153F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  }
};

}  // namespace narrows
