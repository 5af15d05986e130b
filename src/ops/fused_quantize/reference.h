// The scalar definitions of the floats that rms_norm_quantize and gated_quantize quantize.
#pragma once

#include <cmath>

#include "formats/floats.h"
#include "ops/fused_quantize/params.h"

namespace narrows {

struct NormalizeRow {
  NormParams params;

  NARROWS_INLINE void operator()(int64_t row) const {
    const FloatResult& y = params.y;
    const bool adds = params.residual != nullptr;
    const void* sums = adds ? params.residual_out : params.x;
    const int64_t first = row * (adds ? y.columns : params.x_stride);
    double squares = 0;
    for (int64_t column = 0; column < y.columns; ++column) {
      if (adds) {
        store_float(params.residual_out, y.dtype, first + column,
                    load_float(params.x, y.dtype, row * params.x_stride + column) +
                        load_float(params.residual, y.dtype, row * params.residual_stride + column));
      }
      const float sum = load_float(sums, y.dtype, first + column);
      squares += sum * sum;
    }
    const float inverse_rms = 1 / sqrtf(static_cast<float>(squares) / static_cast<float>(y.columns) + params.eps);
    for (int64_t column = 0; column < y.columns; ++column) {
      const float weight = load_float(params.weight, params.weight_dtype, column) + params.weight_offset;
      store_float(y.data, y.dtype, row * y.columns + column,
                  load_float(sums, y.dtype, first + column) * inverse_rms * weight);
    }
  }
};

struct ActivateElement {
  GatedParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const FloatResult& y = params.y;
    const int64_t gate = index / y.columns * params.stride + index % y.columns;
    store_float(y.data, y.dtype, index,
                params.activation(load_float(params.gate_up, y.dtype, gate),
                                  load_float(params.gate_up, y.dtype, gate + y.columns)));
  }
};

}  // namespace narrows
