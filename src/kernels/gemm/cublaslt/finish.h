// What cuBLASLt's own epilogue cannot do within our rounding rules: scale int32 accumulators, and add a bias of any
// type.
#pragma once

#include "kernels/gemm/params.h"

namespace narrows::gemm::cublaslt {

struct FinishElement {
  GemmParams params;
  /// [m, n]: plain int32 accumulators, or for FP8, float32 accumulators with their scales applied.
  const void* acc;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t row = index % params.n;
    if (params.b.type == CodeType::kFp8) {
      store_float(params.out, params.out_dtype, index, static_cast<const float*>(acc)[index] + params.bias_at(row));
    } else {
      const int64_t sum = static_cast<const int32_t*>(acc)[index];
      params.finish(index / params.n, row, static_cast<float>(sum - params.zero_point_term(row)));
    }
  }
};

}  // namespace narrows::gemm::cublaslt
