// The step before a linear layer, fused with the quantization of its result. See docs/ops/fused-quantize.md.
#pragma once

#include <optional>

#include "narrows/activation.h"
#include "narrows/context.h"
#include "narrows/tensor.h"
#include "narrows/weight.h"

namespace narrows {

/// Where M rows of K values go, quantized as `linear` would quantize them.
struct QuantizedOutput {
  /// Any scheme whose activations are dynamic.
  Scheme scheme = {};
  /// Contiguous [..., K]: int8 or float8_e4m3fn.
  Tensor values;
  /// float32 [...], or [..., ceil(K / 128)] for a scheme in blocks. Its rows must be evenly spaced. `linear` reads
  /// block scales in place if rows are adjacent, and blocks M apart, with M rounded up to a multiple of 4.
  Tensor scale;
  /// A hint: the weight of the `linear` that follows. On a GPU, its first bytes start to load into L2.
  std::optional<QuantizedWeight> prefetch = {};
};

/// Inputs may have any strides.
struct RmsNormQuantizeArguments {
  /// A float [..., K], and a float [K].
  Tensor x;
  Tensor weight;
  QuantizedOutput out;
  /// Both or neither, with the shape and type of `x`. The second is contiguous, and may be the first.
  std::optional<Tensor> residual = {};
  std::optional<Tensor> residual_out = {};
  /// Receives y. Contiguous, with the shape and type of `x`.
  std::optional<Tensor> normalized = {};
  float eps = 1e-6F;
  float weight_offset = 0;
};

/// Writes s = x + residual, and quantizes y = s / sqrt(mean(s²) + eps) · (weight + weight_offset). Each of s and y is
/// evaluated in float32, and rounded to the type of `x`.
void rms_norm_quantize(const Context& context, const RmsNormQuantizeArguments& arguments);

struct GatedQuantizeArguments {
  /// A float [..., 2K] with any strides: K gates, and then K up projections.
  Tensor gate_up;
  QuantizedOutput out;
  Activation activation = Activation::kSilu;
  /// A positive L: the gate is at most L, and the up projection within ±L.
  std::optional<float> limit = {};
};

/// Quantizes activation(gate) · up, which is evaluated in float32 and rounded to the type of `gate_up`.
void gated_quantize(const Context& context, const GatedQuantizeArguments& arguments);

}  // namespace narrows
