// The definition of the matrix products, an output element at a time.
#pragma once

#include "kernels/gemm/params.h"

namespace narrows {

struct ReferenceDot {
  GemmParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t token = index / params.n;
    const int64_t row = index % params.n;
    params.finish(token, row, params.b.type == CodeType::kFp8 ? fp8_sum(token, row) : integer_sum(token, row));
  }

  [[nodiscard]] NARROWS_INLINE float integer_sum(int64_t token, int64_t row) const {
    const auto* a = reinterpret_cast<const int8_t*>(params.a + token * params.a_stride);
    const int64_t size = params.b.group_size == 0 ? params.k : params.b.group_size;
    double sum = -params.zero_point_term(row);
    for (int64_t first = 0; first < params.k; first += size) {
      int32_t group = 0;
      for (int64_t k = first; k < smaller(first + size, params.k); ++k) {
        group += a[k] * static_cast<int8_t>(params.b.code(row, k));
      }
      sum += static_cast<double>(group) * params.b.group_scale_at(row, first / size);
    }
    return static_cast<float>(sum);
  }

  [[nodiscard]] NARROWS_INLINE float fp8_sum(int64_t token, int64_t row) const {
    const uint8_t* a = params.a + token * params.a_stride;
    double sum = 0;
    for (int64_t block = 0; block * kScaleBlock < params.k; ++block) {
      double part = 0;
      for (int64_t k = block * kScaleBlock; k < smaller((block + 1) * kScaleBlock, params.k); ++k) {
        part += decode_e4m3(a[k]) * decode_e4m3(params.b.code(row, k));
      }
      if (params.b.block_scaled) {
        part *= params.a_scale[token * params.a_scale_stride + block * params.a_scale_block_stride];
        part *= params.b.scale_at(row, block);
      }
      sum += part;
    }
    return static_cast<float>(sum);
  }
};

}  // namespace narrows
