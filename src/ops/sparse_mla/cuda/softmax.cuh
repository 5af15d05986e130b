// The online softmax of one head, in base 2.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/math.cuh"
#include "ops/sparse_mla/cuda/dequant.cuh"

namespace narrows::mla {

using cuda::fast_exp2;
using cuda::kLog2E;

inline constexpr float kLn2 = 0.6931471805599453F;

/// A tile's softmax constants. An FP4 tile holds K and V × 2^-kFp4Shift, so its scores and its probabilities are both
/// scaled up by that much, while the softmax's denominator is not.
struct TileScale {
  float logit;  // From a score to a base-2 logit.
  float log2_boost = 0;
  float sum_scale = 1;  // 2^-log2_boost

  __device__ __forceinline__ TileScale(float softmax_scale, CacheEncoding encoding) : logit(softmax_scale * kLog2E) {
    if (encoding != CacheEncoding::kV41Fp4) return;
    logit *= 1 << kFp4Shift;
    log2_boost = kFp4Shift;
    sum_scale = 1.0F / (1 << kFp4Shift);
  }
};

struct OnlineSoftmax {
  /// Lazy rescaling, as in FlashAttention-4: row_max moves only when a logit exceeds it by more than this.
  /// Probabilities then stay within 2^8, and the accumulator is seldom rescaled after a work item's first tile.
  static constexpr float kRescaleThreshold = 8;

  float row_max = -FLT_MAX;
  float row_sum = 0;  // Over this thread's probabilities only.

  __device__ __forceinline__ bool needs_rescale(float logit) const { return logit > row_max + kRescaleThreshold; }

  /// Takes a tile's largest logit, and returns the factor that rescales the accumulator.
  __device__ __forceinline__ float update_max(float logit) {
    if (!needs_rescale(logit)) return 1;
    const float factor = fast_exp2(row_max - logit);
    row_max = logit;
    row_sum *= factor;
    return factor;
  }

  __device__ __forceinline__ float probability(float score, TileScale scale) {
    const float prob = fast_exp2(fmaf(score, scale.logit, scale.log2_boost - row_max));
    row_sum = fmaf(prob, scale.sum_scale, row_sum);
    return prob;
  }

  struct Result {
    float lse;
    float normalize;  // From the accumulator to the output.
  };

  /// Adds the sink, once row_sum has been reduced over all threads.
  __device__ __forceinline__ Result finalize(float sink) const {
    if (row_sum == 0) return {sink, 0};
    const float max_with_sink = fmaxf(row_max, fminf(sink * kLog2E, FLT_MAX));
    const float rescale = fast_exp2(row_max - max_with_sink);
    const float total = row_sum * rescale + fast_exp2(fminf(sink * kLog2E - max_with_sink, 0));
    return {fmaxf(row_max * kLn2, sink) + __logf(total), __fdividef(rescale, total)};
  }
};

}  // namespace narrows::mla
