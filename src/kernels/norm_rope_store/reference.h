// The scalar reference of norm_rope_store, for either device.
#pragma once

#include "kernels/norm_rope_store/params.h"

namespace narrows {

/// Each call handles `span` columns of one row, which is the whole row if there is a norm or
/// quantization.
struct ReferenceNormRopeStore {
  NormRopeStoreParams params;
  int64_t span;

  struct Row {
    Floats input;
    int64_t token;
    float factor;
  };

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t spans = ceil_div(params.columns, span);
    const int64_t row_index = index / spans;
    const int64_t first = index % spans * span;
    const int64_t last = smaller(first + span, params.columns);
    RowCoord coord = {row_index / params.heads, row_index % params.heads};
    Row row = {params.row(coord.page, coord.offset), coord.page, 0};
    if (params.norm.weight.data != nullptr) row.factor = params.norm.factor(sum_of_squares(row), params.columns);
    for (int64_t column = first; column < last && params.normalized != nullptr; ++column) {
      store_float(params.normalized, params.input.dtype, row_index * params.columns + column, normalized(row, column));
    }
    if (params.slots.data != nullptr) {
      const int64_t slot = params.slots[row.token];
      if (!params.slots.contains(slot)) return;
      coord = params.slots.locate(slot);
    }
    const RowFormat& format = params.format;
    for (int64_t group = 0; group * format.group_size < format.coded; ++group) encode_group(row, coord, group);
    for (int64_t column = larger(first, format.coded); column < last; ++column) {
      store_float(format.floats.at(coord) + format.float_offset(column), format.float_dtype, 0, rotated(row, column));
    }
  }

  [[nodiscard]] NARROWS_INLINE float sum_of_squares(const Row& row) const {
    double sum = 0;
    for (int64_t column = 0; column < params.columns; ++column) sum += row.input[column] * row.input[column];
    return static_cast<float>(sum);
  }

  [[nodiscard]] NARROWS_INLINE float normalized(const Row& row, int64_t column) const {
    if (params.norm.weight.data == nullptr) return row.input[column];
    float value = row.input[column] * row.factor * params.norm.weight[column];
    if (params.norm.bias.data != nullptr) value += params.norm.bias[column];
    return params.norm.rounds ? rounded_to(params.input.dtype, value) : value;
  }

  [[nodiscard]] NARROWS_INLINE float rotated(const Row& row, int64_t column) const {
    const Rope& rope = params.rope;
    const int64_t start = params.columns - rope.width;
    if (column < start) return normalized(row, column);
    const int64_t half = rope.width / 2;
    const bool writes_interleaved = rope.style == RopeStyle::kInterleaved;
    const int64_t pair = writes_interleaved ? (column - start) / 2 : (column - start) % half;
    const int64_t element = writes_interleaved ? (column - start) % 2 : (column - start) / half;
    const auto value = [&](int64_t which) {
      return normalized(row, start + (rope.style == RopeStyle::kNeox ? which * half + pair : 2 * pair + which));
    };
    const int64_t entry = row.token * rope.stride + element * rope.second_offset + pair;
    const float cosine = rope.cos[entry];
    const float sine = rope.sin[entry];
    return rounded_to(params.input.dtype,
                      Rope::rotate(value(element), value(1 - element), cosine, rope.sign(element == 1) * sine));
  }

  NARROWS_INLINE void encode_group(const Row& row, RowCoord coord, int64_t group) const {
    const RowFormat& format = params.format;
    const int64_t first = group * format.group_size;
    const int64_t last = smaller(first + format.group_size, format.coded);
    uint32_t amax = 0;
    for (int64_t column = first; column < last; ++column) amax = larger(amax, magnitude_bits(rotated(row, column)));
    const float scale = format.stores_scales() ? format.derive_scale(amax) : format.static_scale[0];
    if (format.stores_scales()) format.write_scale(coord, group, scale);
    for (int64_t column = first; column < last; ++column) {
      float value = rotated(row, column) / scale;
      if (format.static_scale != nullptr) value += format.static_scale[1];
      if (format.through_float16) value = rounded_to(DType::kFloat16, value);
      const uint8_t code = is_finite(scale) ? encode(format.rule.type, value, format.lowest_code()) : 0;
      uint8_t& byte = format.codes.at(coord)[format.code_offset(column)];
      byte = column % codes_per_byte(format.rule.type) == 0 ? code : byte | code << 4;
    }
  }
};

}  // namespace narrows
