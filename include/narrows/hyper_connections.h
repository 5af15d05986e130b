// The mixing of residual streams around each sublayer of DeepSeek V4. See docs/ops/hyper-connections.md.
//
// Results are contiguous and overlap no input.
#pragma once

#include <cstdint>
#include <optional>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

struct HcPreArguments {
  /// A float [T, M, H], with M from 1 to 8 and H a multiple of 8.
  Tensor residual;
  /// float32 [M · (M + 2), M · H], [3] and [M · (M + 2)].
  Tensor weight;
  Tensor scale;
  Tensor bias;
  /// float32 [T, M], to collapse the streams with in place of this call's `pre`.
  std::optional<Tensor> pre_mix;
  int64_t sinkhorn_iters = 20;
  double norm_eps = 1e-6;
  double eps = 1e-6;
};

struct HyperMix {
  /// [T, H], of the residual's type.
  Tensor hidden;
  /// float32 [T, M], [T, M] and [T, M, M].
  Tensor pre;
  Tensor post;
  Tensor comb;
};

/// Collapses the streams to a sublayer's input, and computes the coefficients that hc_post takes.
void hc_pre(const Context& context, const HcPreArguments& arguments, const HyperMix& out);

struct HcPostArguments {
  /// The sublayer's output [T, H], of the residual's type.
  Tensor hidden;
  Tensor residual;
  Tensor post;
  Tensor comb;
};

/// out[t, j] = post[t, j] · hidden[t] + Σ_i comb[t, i, j] · residual[t, i], in the shape and type of the residual.
void hc_post(const Context& context, const HcPostArguments& arguments, const Tensor& out);

}  // namespace narrows
