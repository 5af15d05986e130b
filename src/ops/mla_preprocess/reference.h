// The scalar reference of the 16-bit GEMM, for either device.
#pragma once

#include "ops/mla_preprocess/gemm_f16.h"

namespace narrows {

/// Each call computes one output element.
struct ReferenceGemmF16 {
  GemmF16Params gemm;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t flat_row = index / gemm.n;
    const int64_t batch = flat_row % gemm.batches;
    const int64_t row = index % gemm.n;
    double acc = gemm.bias == nullptr ? 0 : gemm.bias[row];
    for (int64_t column = 0; column < gemm.k; ++column) {
      acc += static_cast<double>(load_float(gemm.x, gemm.dtype, flat_row * gemm.x_width + column)) *
             load_float(gemm.weights, gemm.dtype, gemm.weight_index(batch, row, column));
    }
    const int64_t out_index = flat_row * gemm.out_width + row;
    if (gemm.out_scales == nullptr) return store_float(gemm.out, gemm.dtype, out_index, static_cast<float>(acc));
    const float quotient = rounded_to(gemm.dtype, static_cast<float>(acc)) * (1 / gemm.out_scales[batch]);
    static_cast<uint8_t*>(gemm.out)[out_index] = encode(CodeType::kInt8, rounded_to(DType::kFloat16, quotient), -128);
  }
};

}  // namespace narrows
