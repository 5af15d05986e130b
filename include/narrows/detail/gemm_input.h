// The quantization of a layer's input with a static scale. It serves `linear`, and is no public API.
#pragma once

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows::detail {

/// Writes the int8 codes that quantize_with_scale gives for the float matrix `x`, whose rows are dense. int8 cannot
/// hold a NaN, so each row also gets its own copy of the scale, which is NaN if the row is not finite.
///
/// `scale_and_zero_point` is two floats of a packed weight. `row_scales` is contiguous, and the rows of `codes` start
/// at multiples of 8 bytes.
void quantize_static_rows(const Context& context, const Tensor& x, const float* scale_and_zero_point,
                          const Tensor& codes, const Tensor& row_scales);

}  // namespace narrows::detail
