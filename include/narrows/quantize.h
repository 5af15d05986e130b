// Conversion between floats and low-bit codes with scales: x ≈ code · scale. See docs/ops/quantize.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

enum class CodeType { kInt8, kInt4, kFp8, kHiFloat8, kMxFp8, kMxFp4 };

/// Accepts "int8", "int4", "fp8", "hifloat8", "mxfp8" and "mxfp4".
CodeType parse_code_type(std::string_view name);
std::string_view code_type_name(CodeType type);

/// Which elements share a scale.
struct Granularity {
  enum class Kind { kRow, kTensor, kGroup, kTile };

  Kind kind = Kind::kRow;
  int64_t rows = 1;
  int64_t columns = 1;

  static constexpr Granularity row() { return {}; }
  static constexpr Granularity tensor() { return {Kind::kTensor}; }
  /// `size` neighbours along the last axis.
  static constexpr Granularity group(int64_t size) { return {Kind::kGroup, 1, size}; }
  /// A tile of the last two axes.
  static constexpr Granularity tile(int64_t rows, int64_t columns) { return {Kind::kTile, rows, columns}; }
};

struct CodeFormat {
  CodeType type = CodeType::kInt8;
  /// Unset means one scale a row. The MX types always use groups of 32, and must leave it unset.
  std::optional<Granularity> granularity;
};

/// The element type and the shapes of what `quantize` writes for an input of shape `x`.
DType values_dtype(CodeType type);
Shape values_shape(const CodeFormat& format, const Shape& x);
Shape scale_shape(const CodeFormat& format, const Shape& x);

/// Derives a scale from each scale group's largest magnitude, and writes it and the codes.
///
/// `x` is float32, bfloat16 or float16, with any strides. `scale` is float32 or float16, or uint8 for the MX types.
/// `round_scale_up` raises each float32 or MX scale to a power of two that saturates nothing. The rows of `values` may
/// be padded, and a two-axis `scale` may have any strides.
void quantize(const Context& context, const Tensor& x, const CodeFormat& format, const Tensor& values,
              const Tensor& scale, bool round_scale_up = false);

/// Writes the codes of `x` for a given float `scale`. `zero_point`, for int8 only, has the shape of `scale`.
void quantize_with_scale(const Context& context, const Tensor& x, const CodeFormat& format, const Tensor& scale,
                         const std::optional<Tensor>& zero_point, const Tensor& values);

/// out = (code - zero_point) · scale, evaluated in float32. `out` is float32, bfloat16 or float16.
void dequantize(const Context& context, const Tensor& values, const CodeFormat& format, const Tensor& scale,
                const std::optional<Tensor>& zero_point, const Tensor& out);

}  // namespace narrows
