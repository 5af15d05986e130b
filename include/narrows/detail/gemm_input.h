// The quantization of a GEMM's input, during which the GEMM's first weights load. It is no public API.
#pragma once

#include "narrows/detail/weight_prefetch.h"
#include "narrows/quantize.h"

namespace narrows::detail {

/// As `quantize`.
void quantize_dynamic_rows(const Context& context, const Tensor& x, const CodeFormat& format, const Tensor& codes,
                           const Tensor& scale, const WeightPrefetch& prefetch);

/// Writes the int8 codes that quantize_with_scale gives for the float matrix `x`, whose rows are dense. int8 cannot
/// hold a NaN, so each row also gets its own copy of the scale, which is NaN if the row is not finite.
///
/// `scale_and_zero_point` is two floats of a packed weight. `row_scales` is contiguous, and the rows of `codes` start
/// at multiples of 8 bytes.
void quantize_static_rows(const Context& context, const Tensor& x, const float* scale_and_zero_point,
                          const Tensor& codes, const Tensor& row_scales, const WeightPrefetch& prefetch);

}  // namespace narrows::detail
