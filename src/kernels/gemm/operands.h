// Puts operands into the form that GemmParams describes.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/gemm/grouped_params.h"
#include "narrows/weight.h"
#include "runtime/device_call.h"

namespace narrows {

/// TMA needs rows that start at multiples of this, and takes 32-bit coordinates.
inline constexpr int64_t kRowAlignment = 16;
inline constexpr int64_t kMaxGemmSize = INT32_MAX - 1024;

/// The GEMM of `tokens` rows by a packed weight, or by its first expert. It lacks the activations, their scales, the
/// bias and the output.
GemmParams describe_gemm(const QuantizedWeight& weight, int64_t tokens);
GroupedGemmParams describe_grouped_gemm(const QuantizedWeight& weight, int64_t tokens);

/// Describes plain row-major operands that are no packed weight: both of `type`, or 16-bit floats without one. With
/// `block_columns`, they have block scales of that width.
void set_plain_operands(GemmParams& params, std::optional<CodeType> type, int64_t block_columns = 0);

/// Scratch for [rows, columns] codes and then `float_count` scales, in one allocation.
struct CodeBuffer {
  Tensor codes;
  Tensor floats;

  CodeBuffer(const DeviceCall& call, DType dtype, int64_t rows, int64_t columns, int64_t float_count = 0);
};

int64_t count_block_scales(const GemmParams& params);

/// Views `floats` as block scales [m, blocks] with the tokens innermost, and points `params` at them.
Tensor attach_block_scales(Tensor floats, GemmParams& params);

/// Allocates codes [m, k] and their scales, [m] or [m, blocks], and points `params` at them.
CodeBuffer allocate_activations(const DeviceCall& call, GemmParams& params);

/// Quantizes `x`, of m rows, into scratch memory, which it returns, and points `params` at the result.
CodeBuffer quantize_activations(const DeviceCall& call, const Tensor& x, Scheme scheme, GemmParams& params);
/// The same for the SwiGLU of each row's gates and up projections, in a dynamic scheme.
CodeBuffer quantize_gated_activations(const DeviceCall& call, const Tensor& gate_up, Scheme scheme, GemmParams& params);

}  // namespace narrows
