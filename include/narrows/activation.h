// The activation functions of a gated MLP, which computes activation(gate) · up.
#pragma once

#include <string_view>

namespace narrows {

/// kGelu is the exact form, with erf, and kGeluTanh its approximation with tanh. kSwigluOai is gpt-oss's
/// gate · sigmoid(1.702 · gate) · (up + 1).
enum class Activation { kSilu, kGelu, kGeluTanh, kSwigluOai };

/// Accepts "silu", "gelu", "gelu_tanh" and "swiglu_oai".
Activation parse_activation(std::string_view name);

}  // namespace narrows
