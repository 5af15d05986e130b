// The scalar references of hc_pre and hc_post, as loop bodies for either device.
#pragma once

#include "ops/hyper_connections/params.h"

namespace narrows {

/// The first step of hc_pre. Call i computes element i of `acc`, [T, mixes + 1]: a token's dot products, and then its
/// sum of squares.
struct ReferenceGemm {
  HcPreParams params;
  float* acc;

  NARROWS_INLINE void operator()(int64_t index) const {
    const auto [tokens, streams, width, dtype] = params.shape;
    const int mixes = count_mixes(streams);
    const int64_t token = index / (mixes + 1);
    const int64_t mix = index % (mixes + 1);
    double sum = 0;
    for (int stream = 0; stream < streams; ++stream) {
      for (int column = 0; column < width; ++column) {
        const float x = load_float(params.residual.row(token, stream), dtype, column);
        sum += x * (mix == mixes ? x : load_float(params.weight.row(mix), DType::kFloat32, stream * width + column));
      }
    }
    acc[index] = static_cast<float>(sum);
  }
};

/// The second step. Call i does token i.
struct ReferenceCoefficients {
  HcPreParams params;
  const float* acc;

  NARROWS_INLINE void operator()(int64_t token) const {
    const int mixes = count_mixes(params.shape.streams);
    const float* own = acc + token * (mixes + 1);
    params.write_coefficients(token, own, own[mixes]);
  }
};

/// The last step. Call i does element i of `hidden`.
struct ReferenceCollapse {
  HcPreParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const auto [tokens, streams, width, dtype] = params.shape;
    const int64_t token = index / width;
    float sum = 0;
    for (int i = 0; i < streams; ++i) {
      sum += params.collapse_factors(token)[i] * load_float(params.residual.row(token, i), dtype, index % width);
    }
    store_float(params.hidden.data, dtype, index, sum);
  }
};

/// Call i does element i of the result.
struct ReferencePost {
  HcPostParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const auto [tokens, streams, width, dtype] = params.shape;
    const int64_t row = index / width;
    const int64_t token = row / streams;
    float sum = params.post[row] * load_float(params.hidden.row(token), dtype, index % width);
    for (int i = 0; i < streams; ++i) {
      const float factor = params.comb[(token * streams + i) * streams + row % streams];
      sum += factor * load_float(params.residual.row(token, i), dtype, index % width);
    }
    store_float(params.out.data, dtype, index, sum);
  }
};

}  // namespace narrows
