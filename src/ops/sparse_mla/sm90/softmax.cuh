// The running softmax of one head, in base 2.
#pragma once

#include <cfloat>

#include "ops/sparse_mla/sm90/block.cuh"

namespace narrows::mla_sm90 {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// What turns a tile's scores into logits, and its weights into those for its entries as they are stored.
struct TileScale {
  float logit;
  float shortfall = 0;
  float share = 1;  // 2^-shortfall

  __device__ __forceinline__ TileScale(float softmax_scale, TileKind kind) : logit(softmax_scale * kLog2E) {
    if (kind.encoding() != CacheEncoding::kV41Fp4) return;
    logit *= 1 << kFp4Shortfall;
    shortfall = kFp4Shortfall;
    share = 1.0F / (1 << kFp4Shortfall);
  }
};

struct RunningSoftmax {
  /// The peak follows the largest logit only once that has passed it by this much. The weights then stay below 2^8, and
  /// after a job's first tile the sums seldom have to be rescaled.
  static constexpr float kSlack = 8;

  float peak = -FLT_MAX;
  float sum = 0;  // Of this thread's weights.

  __device__ __forceinline__ bool is_passed_by(float logit) const { return logit > peak + kSlack; }

  /// Takes the largest logit of a tile, and returns the factor on what was summed before it.
  __device__ __forceinline__ float follow(float logit) {
    if (!is_passed_by(logit)) return 1;
    const float factor = fast_exp2(peak - logit);
    peak = logit;
    sum *= factor;
    return factor;
  }

  __device__ __forceinline__ float weigh(float score, TileScale scale) {
    const float weight = fast_exp2(fmaf(score, scale.logit, scale.shortfall - peak));
    sum = fmaf(weight, scale.share, sum);
    return weight;
  }
};

/// A job's sink for one of its heads. It is fetched at the start, to be there by the end.
__device__ __forceinline__ float fetch_sink(const Arguments& arguments, const Job& job, int head) {
  const float* sinks = arguments.params.sinks;
  return sinks != nullptr && job.split <= 0 && head < job.heads ? __ldg(sinks + job.first_head + head) : -INFINITY;
}

/// Adds the sink to a head's softmax, whose sum is now that of all threads. Writes its `lse` and its last factor.
__device__ __forceinline__ void conclude_head(const Arguments& arguments, Note& note, int head, RunningSoftmax softmax,
                                              float sink) {
  const Job job = note.job;
  float lse = note.header.kind.has(TileKind::kPaddingRow) ? -INFINITY : sink;
  float factor = 0;
  if (softmax.sum != 0) {
    const float top = fmaxf(softmax.peak, fminf(sink * kLog2E, FLT_MAX));
    const float share = fast_exp2(softmax.peak - top);
    const float total = softmax.sum * share + fast_exp2(fminf(sink * kLog2E - top, 0));
    factor = __fdividef(share, total);
    lse = fmaxf(softmax.peak * kLn2, sink) + __logf(total);
  }
  note.normalize[head] = factor;
  float* first =
      job.has_whole_row() ? arguments.params.lse + job.line : arguments.partials.lse + partial_line(arguments, job);
  if (head < job.heads) first[head] = lse;
}

}  // namespace narrows::mla_sm90
