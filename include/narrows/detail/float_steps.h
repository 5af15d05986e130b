// The steps of fused_quantize.h without the quantization, for decoder_blocks. They are no public API and check nothing:
// all tensors are contiguous and on the CPU, and all but the norm's weight are float32 matrices.
#pragma once

#include <optional>

#include "narrows/activation.h"
#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows::detail {

/// Adds any `update` to `x`, and writes the norm of the sum to `y`.
void rms_norm(const Context& context, const Tensor& x, const std::optional<Tensor>& update, const Tensor& weight,
              float eps, const Tensor& y);

void gated_activation(const Context& context, const Tensor& gate_up, Activation activation, const Tensor& y);

}  // namespace narrows::detail
