// A product in which each token is multiplied by one matrix of several.
#pragma once

#include <cstdint>

#include "kernels/gemm/params.h"

namespace narrows {

/// The matrix that lies `offset` bytes after `b`.
NARROWS_INLINE PackedMatrix later_matrix(PackedMatrix b, int64_t offset) {
  b.codes += offset;
  b.scale = reinterpret_cast<const float*>(reinterpret_cast<const uint8_t*>(b.scale) + offset);
  if (b.group_scale != nullptr) b.group_scale = static_cast<const uint8_t*>(b.group_scale) + offset;
  b.row_sums = nullptr;
  return b;
}

struct ExpertParams {
  /// All the tokens, with the first expert's matrix, no bias and no zero point.
  GemmParams product;
  int64_t experts = 0;
  /// From each part of an expert's matrix to the same part of the next one's.
  int64_t expert_bytes = 0;

  /// The tokens `first` to first + count - 1 by one expert, into the rows of `out` from `first_result` on.
  [[nodiscard]] NARROWS_INLINE GemmParams part(int64_t expert, int64_t first, int64_t count,
                                               int64_t first_result) const {
    GemmParams params = product;
    params.m = count;
    params.a += first * product.a_stride;
    params.a_scale += first * product.a_scale_stride;
    params.b = later_matrix(product.b, expert * expert_bytes);
    const int64_t result_bytes = product.out_dtype == DType::kFloat32 ? 4 : 2;
    params.out = static_cast<uint8_t*>(product.out) + first_result * product.n * result_bytes;
    return params;
  }
};

}  // namespace narrows
