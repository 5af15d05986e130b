// Puts operands into the form that GemmParams describes.
#pragma once

#include <cstdint>

#include "kernels/gemm/experts.h"
#include "narrows/weight.h"
#include "runtime/device_call.h"

namespace narrows {

/// The GPU's copy engine needs rows that start at multiples of this, and takes 32-bit coordinates.
inline constexpr int64_t kRowAlignment = 16;
inline constexpr int64_t kMaxGemmSize = INT32_MAX - 1024;

/// A product of `tokens` rows by a packed weight, or by its first expert. It lacks the activations, their scales unless
/// the weight has those, the bias and the output.
GemmParams describe_product(const QuantizedWeight& weight, int64_t tokens);
ExpertParams describe_experts(const QuantizedWeight& weight, int64_t tokens);

/// Scratch for [rows, columns] codes and then `float_count` scales, in one allocation.
struct CodeBuffer {
  Tensor codes;
  Tensor floats;

  CodeBuffer(const DeviceCall& call, DType dtype, int64_t rows, int64_t columns, int64_t float_count = 0);
};

int64_t count_block_scales(const GemmParams& params);

/// Views `floats` as block scales [m, blocks] with the tokens innermost, and points `params` at them.
Tensor place_block_scales(Tensor floats, GemmParams& params);

/// Allocates codes [m, k] and their scales, [m] or [m, blocks], and points `params` at them. A weight with an input
/// scale of its own keeps that.
CodeBuffer allocate_activations(const DeviceCall& call, GemmParams& params);

/// Quantizes `x`, of m rows, into scratch memory, which it returns, and points `params` at the result.
CodeBuffer quantize_activations(const DeviceCall& call, const Tensor& x, Scheme scheme, GemmParams& params);
/// The same for the SwiGLU of each row's two halves, in a dynamic scheme.
CodeBuffer quantize_gated_activations(const DeviceCall& call, const Tensor& gate_up, Scheme scheme, GemmParams& params);

}  // namespace narrows
