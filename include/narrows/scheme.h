// The ways in which a linear layer's weights and activations can be quantized. See docs/ops/weights.md.
#pragma once

#include <string_view>

namespace narrows {

enum class Scheme {
  kW8A8Dynamic,
  kW8A8Static,
  kW4A8Dynamic,
  kFp8PerTensor,
  kFp8PerChannel,
  kFp8Block,
  kW4A16,
  kW8A16,
  kNvFp4,
  kMxFp4,
  kMxFp4Fp8,
  kFp8Block32,
};

/// Accepts a canonical name such as "w8a8_dynamic", or an alias, in any case.
Scheme parse_scheme(std::string_view name);

/// The canonical name.
std::string_view scheme_name(Scheme scheme);

}  // namespace narrows
