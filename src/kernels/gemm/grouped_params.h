// A grouped GEMM: each token is multiplied by one of several experts' matrices.
#pragma once

#include <cstdint>

#include "kernels/gemm/params.h"

namespace narrows {

/// The matrix that lies `offset` bytes after `b`.
NARROWS_INLINE PackedMatrix offset_matrix(PackedMatrix b, int64_t offset) {
  b.codes += offset;
  b.scale = reinterpret_cast<const float*>(reinterpret_cast<const uint8_t*>(b.scale) + offset);
  if (b.group_scale != nullptr) b.group_scale = static_cast<const uint8_t*>(b.group_scale) + offset;
  b.row_sums = nullptr;
  return b;
}

struct GroupedGemmParams {
  /// All the tokens, with the first expert's matrix, no bias and no zero point.
  GemmParams gemm;
  int64_t experts = 0;
  /// The stride between experts, which is the same for codes and for scales.
  int64_t expert_bytes = 0;

  /// The dense GEMM of one expert with `count` tokens from `first` on, into the rows of `out` from `first_out` on.
  [[nodiscard]] NARROWS_INLINE GemmParams of_expert(int64_t expert, int64_t first, int64_t count,
                                                    int64_t first_out) const {
    GemmParams params = gemm;
    params.m = count;
    params.a += first * gemm.a_stride;
    params.a_scale += first * gemm.a_scale_stride;
    params.b = offset_matrix(gemm.b, expert * expert_bytes);
    const int64_t out_bytes = gemm.out_dtype == DType::kFloat32 ? 4 : 2;
    params.out = static_cast<uint8_t*>(gemm.out) + first_out * gemm.n * out_bytes;
    return params;
  }
};

}  // namespace narrows
