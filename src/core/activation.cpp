#include "core/activation.h"

namespace narrows {

Activation parse_activation(std::string_view name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "swiglu_oai") return Activation::kSwigluOai;
  throw std::invalid_argument(concat("activation must be silu, gelu, gelu_tanh or swiglu_oai, got '", name, "'"));
}

GatedActivation GatedActivation::checked(const Check& check, Activation function, std::string_view name,
                                         std::optional<float> limit) {
  const GatedActivation activation = {function, limit.value_or(INFINITY)};
  check.that(activation.limit > 0, name, " must be positive, got ", activation.limit);
  return activation;
}

}  // namespace narrows
