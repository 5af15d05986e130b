// The scalar definition of gqa_attention.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/floats.h"
#include "ops/gqa_attention/params.h"

namespace narrows {

/// Writes a query or a key, normalized, rotated and multiplied by `scale`.
NARROWS_INLINE void rotate_head(const GqaParams& params, int64_t token, int64_t head, const HeadNorm& norm, float scale,
                                float* __restrict to) {
  const int64_t half = params.dim / 2;
  const float* x = params.input(token, head);
  float normalized[kGqaMaxHeadDim];
  if (norm.weight != nullptr) {
    float squares = 0;
    for (int64_t i = 0; i < 2 * half; ++i) squares += x[i] * x[i];
    const float inverse_rms = 1 / __builtin_sqrtf(squares / static_cast<float>(params.dim) + params.eps);
    for (int64_t i = 0; i < 2 * half; ++i) normalized[i] = x[i] * inverse_rms * load_float(norm.weight, norm.dtype, i);
    x = normalized;
  }
  const float* cos = params.cos + token * half;
  const float* sin = params.sin + token * half;
  for (int64_t i = 0; i < half; ++i) {
    to[i] = (x[i] * cos[i] - x[half + i] * sin[i]) * scale;
    to[half + i] = (x[half + i] * cos[i] + x[i] * sin[i]) * scale;
  }
}

/// Writes a token's queries for one KV head, and returns its key in `key`.
NARROWS_INLINE void rotate_heads(const GqaParams& params, int64_t token, int64_t kv_head, float* key) {
  for (int64_t i = 0; i < params.group; ++i) {
    rotate_head(params, token, kv_head * params.group + i, params.q_norm, params.softmax_scale,
                params.query(kv_head, token * params.group + i));
  }
  rotate_head(params, token, params.heads() + kv_head, params.k_norm, 1, key);
  if (params.cache_dtype != DType::kFloat16) return;
  // An infinite key may score -∞, which would leave its token out unseen.
  constexpr float kRoundsToInfinity = 65520;
  for (int64_t i = 0; i < params.dim; ++i) {
    key[i] = __builtin_fabsf(key[i]) < kRoundsToInfinity ? key[i] : __builtin_nanf("");
  }
}

NARROWS_INLINE void gqa_append_reference(const GqaParams& params, int64_t token, int64_t kv_head) {
  float key[kGqaMaxHeadDim] = {};
  rotate_heads(params, token, kv_head, key);
  const float* value = params.input(token, params.heads() + params.kv_heads + kv_head);
  for (int64_t i = 0; i < params.dim; ++i) {
    store_float(params.key(kv_head, params.position + token), params.cache_dtype, i * kGqaPageTokens, key[i]);
    store_float(params.value(kv_head, params.position + token), params.cache_dtype, i, value[i]);
  }
}

NARROWS_INLINE void gqa_attend_reference(const GqaParams& params, int64_t kv_head, int64_t row) {
  const auto score = [&](int64_t index) {
    double sum = 0;
    for (int64_t i = 0; i < params.dim; ++i) {
      sum += double{params.query(kv_head, row)[i]} *
             load_float(params.key(kv_head, index), params.cache_dtype, i * kGqaPageTokens);
    }
    return sum;
  };
  double most = score(params.first_key(row));
  for (int64_t index = params.first_key(row); index < params.end_key(row); ++index) most = larger(most, score(index));
  double total = 0;
  double sums[kGqaMaxHeadDim] = {};
  for (int64_t index = params.first_key(row); index < params.end_key(row); ++index) {
    const double weight = std::exp(score(index) - most);
    total += weight;
    for (int64_t i = 0; i < params.dim; ++i) {
      sums[i] += weight * load_float(params.value(kv_head, index), params.cache_dtype, i);
    }
  }
  for (int64_t i = 0; i < params.dim; ++i) params.result(kv_head, row)[i] = static_cast<float>(sums[i] / total);
}

}  // namespace narrows
