// The scalar reference of quantize and dequantize.
#pragma once

#include "ops/quantize/params.h"

namespace narrows {

NARROWS_INLINE float load_input(const QuantizeParams& params, int64_t row, int64_t column) {
  return load_float(params.floats, params.float_dtype, row * params.float_stride + column);
}

struct ComputeGroupScale {
  QuantizeParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const ScaleGroup group = params.grid.group(index);
    uint32_t amax = 0;
    for (int64_t row = group.row; row < group.row + group.rows; ++row) {
      for (int64_t column = group.column; column < group.column + group.columns; ++column) {
        amax = larger(amax, magnitude_bits(load_input(params, row, column)));
      }
    }
    store_scale(params.scale, params.rule.dtype, group.scale_index, dynamic_scale(params.rule, amax));
  }
};

struct EncodeByte {
  QuantizeParams params;

  [[nodiscard]] NARROWS_INLINE uint8_t code(int64_t row, int64_t column) const {
    const int64_t scale_index = params.grid.scale_index(row, column);
    const float scale = load_scale(params.scale, params.rule.dtype, scale_index);
    if (params.dynamic && !is_finite(scale)) return 0;
    float value = load_input(params, row, column) / scale;
    if (params.zero_point != nullptr) value += params.zero_point_at(scale_index);
    return encode(params.rule.type, value, params.lowest_code());
  }

  NARROWS_INLINE void operator()(int64_t index) const {
    const int per_byte = codes_per_byte(params.rule.type);
    const int64_t row = index * per_byte / params.grid.columns;
    const int64_t column = index * per_byte % params.grid.columns;
    const int high = per_byte == 2 ? code(row, column + 1) << 4 : 0;
    params.codes[row * params.code_stride + column / per_byte] = static_cast<uint8_t>(code(row, column) | high);
  }
};

struct DecodeElement {
  QuantizeParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t row = index / params.grid.columns;
    const int64_t column = index % params.grid.columns;
    const int64_t scale_index = params.grid.scale_index(row, column);
    const CodeType type = params.rule.type;
    const float code = decode(type, load_code(type, params.codes + row * params.code_stride, column));
    const float scale = load_scale(params.scale, params.rule.dtype, scale_index);
    store_float(params.floats, params.float_dtype, row * params.float_stride + column,
                (code - params.zero_point_at(scale_index)) * scale);
  }
};

}  // namespace narrows
