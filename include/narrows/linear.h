// GEMMs of low-bit operands. See docs/ops/linear.md.
#pragma once

#include <optional>
#include <string>

#include "narrows/context.h"
#include "narrows/tensor.h"
#include "narrows/weight.h"

namespace narrows {

struct ScaledMmArguments {
  /// [M, K] and [N, K], both int8 or both float8_e4m3fn, with any strides.
  Tensor a;
  Tensor b;
  /// float32. [M] and [N], or one element each; or, for FP8 in blocks, [M, ceil(K / 128)] and
  /// [ceil(N / 128), ceil(K / 128)].
  Tensor a_scale;
  Tensor b_scale;
  /// A float [N].
  std::optional<Tensor> bias;
  /// Contiguous [M, N]: float32, bfloat16 or float16.
  Tensor out;
};

/// out = (a · bᵀ) · b_scale · a_scale + bias, rounded once.
void scaled_mm(const Context& context, const ScaledMmArguments& arguments);

struct LinearArguments {
  /// [..., K], with any strides: float32, bfloat16 or float16, or with `x_scale` the codes that the scheme would make.
  Tensor x;
  QuantizedWeight weight;
  /// A float [N].
  std::optional<Tensor> bias;
  /// Contiguous [..., N] of a float type.
  Tensor out;
  /// float32 [...], or [..., ceil(K / 128)] for a scheme in blocks.
  std::optional<Tensor> x_scale = {};
  /// Gives a row the same bits alone and in any batch.
  bool batch_invariant = false;
};

/// Whether `x_scale` may be given. It may not for 16-bit activations, for a static scheme, or for a shard that starts
/// inside a block of scales.
bool accepts_quantized_input(const QuantizedWeight& weight);

/// Quantizes `x` as the weight's scheme says, unless it is quantized already, and writes x · Wᵀ + bias.
void linear(const Context& context, const LinearArguments& arguments);

/// Names the kernel that the call would use, or throws what the call would throw. Reads and writes no tensor.
std::string which_kernel(const Context& context, const ScaledMmArguments& arguments);
std::string which_kernel(const Context& context, const LinearArguments& arguments);

}  // namespace narrows
