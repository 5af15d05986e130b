// Puts operands into the form that GemmParams describes.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "kernels/gemm/grouped_params.h"
#include "kernels/gemm/prefetch.h"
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

  CodeBuffer() = default;
  CodeBuffer(const DeviceCall& call, DType dtype, int64_t rows, int64_t columns, int64_t float_count = 0);
};

/// Allocates codes [m, k] and their scales, [m] or [m, blocks], and points `params` at them. With a_is_float, the
/// codes are floats of a_dtype, and there are no scales.
CodeBuffer allocate_activations(const DeviceCall& call, GemmParams& params);

/// How a scheme quantizes its activations.
CodeFormat activation_format(Scheme scheme);

/// The a_dtype for an input of this type: a GPU rounds float32 to bfloat16.
inline DType operand_dtype(Device device, DType input) {
  return device.is_cuda() && input == DType::kFloat32 ? DType::kBFloat16 : input;
}

/// Whether kernels can read the floats `x` where they are, as the activations of a GEMM with a_is_float.
bool is_readable_in_place(const DeviceCall& call, const Tensor& x, const GemmParams& params);
void attach_floats(const Tensor& x, GemmParams& params);

/// Points `params` at the floats `x` and sets quantizes_a, if a GPU kernel can read them where they are and the scheme
/// quantizes them dynamically. Returns whether it did.
bool attach_unquantized(const DeviceCall& call, const Tensor& x, GemmParams& params);

/// Points `params` at the activations that `weight` wants for the floats `x`, of m rows, and returns their memory.
/// They are quantized, or with a_is_float have a_dtype and the weight's order of columns.
CodeBuffer prepare_activations(const DeviceCall& call, const Tensor& x, const QuantizedWeight& weight,
                               GemmParams& params, const WeightPrefetch& prefetch = {});

/// Checks that `codes` and `scale` are what a dynamic scheme makes of floats of this shape.
void check_quantized_input(const Check& check, Scheme scheme, std::string_view codes_name, const Tensor& codes,
                           std::string_view scale_name, const Tensor& scale, const Shape& shape, Device device);
/// The same for the input `x` of a weight, which must accept one.
void check_quantized_input(const Check& check, const QuantizedWeight& weight, const Tensor& codes, const Tensor& scale);

/// `codes` as a matrix that the kernels can read: in place if possible, and otherwise a copy.
Tensor readable_codes(const DeviceCall& call, const Tensor& codes);

/// A copy of `codes` that ends at column `end`, with zeros in the rest of each row if `zero_padded`.
Tensor copy_codes(const DeviceCall& call, const Tensor& codes, int64_t end, bool zero_padded);

/// Points `params` at activations that are quantized already, or at the copies that it returns. With `whole_k_blocks`,
/// each row is followed by zeros up to a multiple of 128 columns.
CodeBuffer attach_activations(const DeviceCall& call, const Tensor& codes, const Tensor& scale, GemmParams& params,
                              bool whole_k_blocks = false);

}  // namespace narrows
