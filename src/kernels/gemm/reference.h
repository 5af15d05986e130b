// The definition of the quantized GEMMs, an output element at a time.
#pragma once

#include "kernels/gemm/params.h"

namespace narrows {

struct ReferenceDot {
  GemmParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t token = index / params.n;
    const int64_t row = index % params.n;
    const PackedMatrix& b = params.b;
    // All the scales are constant within a segment.
    int64_t segment = b.block_scaled ? b.block_columns() : params.k;
    if (b.group_size != 0) segment = smaller(segment, b.group_size);
    double acc = -params.zero_point_term(row);
    for (int64_t first = 0; first < params.k; first += segment) {
      double partial = dot(token, row, first, smaller(first + segment, params.k)) * b.group_scale_at(row, first);
      if (b.block_scaled) {
        partial *= params.a_scale[token * params.a_scale_stride + b.block_of(first) * params.a_scale_block_stride];
        partial *= b.scale_at(row, b.block_of(first));
      }
      acc += partial;
    }
    params.finish(token, row, static_cast<float>(acc));
  }

  /// Of the columns `first` to last - 1, which lie in one group. Integer codes give the exact sum.
  [[nodiscard]] NARROWS_INLINE double dot(int64_t token, int64_t row, int64_t first, int64_t last) const {
    const uint8_t* a = params.a + token * params.a_stride;
    if (params.a_is_float) {
      const auto zero_point = static_cast<float>(params.b.zero_point_at(row, first));
      double sum = 0;
      for (int64_t k = first; k < last; ++k) {
        sum += double{load_float(a, params.a_dtype, k)} * (decode(params.b.type, params.b.code(row, k)) - zero_point);
      }
      return sum;
    }
    if (is_integer(params.a_type) && is_integer(params.b.type)) {
      int32_t sum = 0;
      for (int64_t k = first; k < last; ++k)
        sum += static_cast<int8_t>(a[k]) * static_cast<int8_t>(params.b.code(row, k));
      return sum;
    }
    double sum = 0;
    for (int64_t k = first; k < last; ++k)
      sum += decode(params.a_type, a[k]) * decode(params.b.type, params.b.code(row, k));
    return sum;
  }
};

}  // namespace narrows
