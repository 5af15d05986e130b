// The parameters and kernels of hc_pre and hc_post, and the arithmetic that the kernels share.
#pragma once

#include <cmath>
#include <cstdint>

#include "cpu/dispatch.h"
#include "kernels/residual/view.h"
#include "runtime/device_call.h"

#ifdef __CUDACC__
#include "cuda/math.cuh"
#endif

namespace narrows {

/// A mix is one row of the weight, and gives one coefficient: M for `pre`, M for `post` and M · M for `comb`.
NARROWS_INLINE constexpr int count_mixes(int streams) { return streams * (streams + 2); }
inline constexpr int kMaxMixes = count_mixes(kMaxStreams);

/// Sinkhorn's iterations are one long dependency chain, so the GPU uses its approximate reciprocal, which is within one
/// ulp.
NARROWS_INLINE float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  return cuda::fast_reciprocal(value);
#else
  return 1 / value;
#endif
}

/// An M × M matrix in row-major order.
struct MixMatrix {
  float* entries;
  int size;

  NARROWS_INLINE void softmax_rows(float eps) const {
    for (int i = 0; i < size; ++i) {
      float* row = entries + i * size;
      float row_max = row[0];
      for (int j = 1; j < size; ++j) row_max = larger(row_max, row[j]);
      float sum = 0;
      for (int j = 0; j < size; ++j) sum += row[j] = expf(row[j] - row_max);
      const float factor = reciprocal(sum);
      for (int j = 0; j < size; ++j) row[j] = row[j] * factor + eps;
    }
  }

  NARROWS_INLINE void normalize_rows(float eps) const { normalize(size, 1, eps); }
  NARROWS_INLINE void normalize_columns(float eps) const { normalize(1, size, eps); }

 private:
  NARROWS_INLINE void normalize(int outer_stride, int step, float eps) const {
    for (int i = 0; i < size; ++i) {
      float* entries_of = entries + i * outer_stride;
      float sum = eps;
      for (int j = 0; j < size; ++j) sum += entries_of[j * step];
      const float factor = reciprocal(sum);
      for (int j = 0; j < size; ++j) entries_of[j * step] *= factor;
    }
  }
};

/// Arrays of floats are contiguous.
struct HcPreParams {
  ResidualShape shape;
  ResidualView residual;
  ResidualView weight;  // Mix i is weight.row(i).
  const float* scale;
  const float* bias;
  const float* pre_mix;  // May be null.
  int64_t iterations;
  float norm_eps;
  float eps;
  ResidualView hidden;
  float* pre;
  float* post;
  float* comb;

  [[nodiscard]] NARROWS_INLINE float scale_of(int mix) const { return scale[smaller(mix / shape.streams, 2)]; }

  [[nodiscard]] NARROWS_INLINE float norm_factor(float sum_of_squares) const {
    return 1 / sqrtf(sum_of_squares / static_cast<float>(shape.streams * shape.width) + norm_eps);
  }

  [[nodiscard]] NARROWS_INLINE float pre_of(float logit) const { return 1 / (1 + expf(-logit)) + eps; }
  [[nodiscard]] static NARROWS_INLINE float post_of(float logit) { return 2 / (1 + expf(-logit)); }

  /// Turns the logits of `comb` into its values.
  NARROWS_INLINE void sinkhorn(MixMatrix matrix) const {
    matrix.softmax_rows(eps);
    matrix.normalize_columns(eps);
    for (int64_t done = 1; done < iterations; ++done) {
      matrix.normalize_rows(eps);
      matrix.normalize_columns(eps);
    }
  }

  /// Writes a token's coefficients, given each mix's dot product with its flattened residual.
  NARROWS_INLINE void write_coefficients(int64_t token, const float* dots, float sum_of_squares) const {
    const int streams = shape.streams;
    const float factor = norm_factor(sum_of_squares);
    float logits[kMaxMixes];
    for (int mix = 0; mix < count_mixes(streams); ++mix) logits[mix] = scale_of(mix) * (dots[mix] * factor) + bias[mix];
    for (int i = 0; i < streams; ++i) {
      pre[token * streams + i] = pre_of(logits[i]);
      post[token * streams + i] = post_of(logits[streams + i]);
    }
    sinkhorn({logits + 2 * streams, streams});
    for (int i = 0; i < streams * streams; ++i) comb[token * streams * streams + i] = logits[2 * streams + i];
  }

  /// The factors of the weighted sum that collapses a token's residual streams. Call write_coefficients first.
  [[nodiscard]] NARROWS_INLINE const float* collapse_factors(int64_t token) const {
    return (pre_mix != nullptr ? pre_mix : pre) + token * shape.streams;
  }
};

struct HcPostParams {
  ResidualShape shape;
  ResidualView hidden;
  ResidualView residual;
  const float* post;
  const float* comb;
  ResidualView out;
};

template <cpu::Isa kIsa>
void hc_pre_cpu(const Context& context, const HcPreParams& params);
void hc_pre_cuda(const DeviceCall& call, const HcPreParams& params);
std::string_view hc_pre_cuda_unsupported_reason(const DeviceCall& call, const HcPreParams& params);
void hc_pre_sm90(const DeviceCall& call, const HcPreParams& params);
std::string_view hc_pre_sm90_unsupported_reason(const DeviceCall& call, const HcPreParams& params);

template <cpu::Isa kIsa>
void hc_post_cpu(const Context& context, const HcPostParams& params);
void hc_post_cuda(const DeviceCall& call, const HcPostParams& params);
std::string_view hc_post_cuda_unsupported_reason(const DeviceCall& call, const HcPostParams& params);

}  // namespace narrows
