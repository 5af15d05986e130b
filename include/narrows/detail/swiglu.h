// SwiGLU inside the quantization of a layer's input. It serves the Python package's models, and is no public API.
//
// The last axis of `gate_up` holds K gates and then K up projections. The input is silu(gate) · up, rounded to their
// type. Only 16-bit floats on a GPU have a fast kernel, whose sigmoid is a few ulps of float32 off.
#pragma once

#include "narrows/linear.h"
#include "narrows/quantize.h"

namespace narrows::detail {

/// As `quantize`. `gate_up` is contiguous.
void quantize_swiglu(const Context& context, const Tensor& gate_up, const CodeFormat& format, const Tensor& values,
                     const Tensor& scale);

/// As `linear` in a dynamic scheme, with `gate_up` for `arguments.x`.
void swiglu_linear(const Context& context, const LinearArguments& arguments);

}  // namespace narrows::detail
