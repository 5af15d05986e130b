// The activation functions of a gated MLP, which computes activation(gate) · up.
#pragma once

#include <string_view>

namespace narrows {

/// kGelu is the exact form, with erf, and kGeluTanh its approximation with tanh.
enum class Activation { kSilu, kGelu, kGeluTanh };

/// Accepts "silu", "gelu" and "gelu_tanh".
Activation parse_activation(std::string_view name);

}  // namespace narrows
