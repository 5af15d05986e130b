// What every kernel of moe_route receives, and the steps that they take alike.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/ranking.h"
#include "narrows/detail/decoder_checks.h"
#include "narrows/moe.h"

namespace narrows {

using detail::kMaxRoutedExperts;
using detail::kMaxTopK;

/// The ordered score of an expert that is taken already, or whose group was dropped.
inline constexpr OrderedScore kUnavailable = 0;

/// Even NaN is available, so that a row always has enough different experts.
NARROWS_INLINE OrderedScore choice_score(float value) { return larger<OrderedScore>(ordered_score(value), 1); }

struct RouteParams {
  int64_t rows = 0;
  int experts = 0;
  int top_k = 0;
  const void* logits = nullptr;  // With no gaps in a row.
  DType dtype = DType::kFloat32;
  int64_t stride = 0;

  /// Each null, or contiguous.
  const float* bias = nullptr;
  const float* image_bias = nullptr;
  const uint8_t* image_mask = nullptr;
  const void* token_ids = nullptr;
  bool token_ids_are_int64 = false;
  const int32_t* hash_table = nullptr;
  int64_t vocabulary = 0;

  Scoring scoring = Scoring::kSoftmax;
  bool normalize = true;
  float scale = 1;
  int num_groups = 1;
  int top_groups = 1;
  int group_size = 0;
  GroupScore group_score = GroupScore::kTop2Sum;

  float* weights = nullptr;
  int32_t* ids = nullptr;

  [[nodiscard]] NARROWS_INLINE float logit(int64_t row, int expert) const {
    return load_float(logits, dtype, row * stride + expert);
  }

  [[nodiscard]] NARROWS_INLINE bool is_image(int64_t row) const {
    return image_mask != nullptr && image_mask[row] != 0;
  }
  [[nodiscard]] NARROWS_INLINE const float* bias_of(int64_t row) const { return is_image(row) ? image_bias : bias; }
  [[nodiscard]] NARROWS_INLINE bool is_hashed(int64_t row) const { return token_ids != nullptr && !is_image(row); }
  [[nodiscard]] NARROWS_INLINE bool drops_groups() const { return top_groups < num_groups; }

  /// -1 where the token or the table's entry is out of range.
  [[nodiscard]] NARROWS_INLINE int hashed_expert(int64_t row, int i) const {
    const int64_t token =
        token_ids_are_int64 ? static_cast<const int64_t*>(token_ids)[row] : static_cast<const int32_t*>(token_ids)[row];
    const int expert = token >= 0 && token < vocabulary ? hash_table[token * top_k + i] : -1;
    return expert >= 0 && expert < experts ? expert : -1;
  }

  /// A softmax score is yet to be divided by the sum of its row's.
  [[nodiscard]] NARROWS_INLINE float score(float x, float max_logit) const {
    if (scoring == Scoring::kSoftmax) return expf(x - max_logit);
    if (scoring == Scoring::kSigmoid) return 1 / (1 + expf(-x));
    return sqrtf(x > 20 ? x : log1pf(expf(x)));
  }

  /// `ordered` has the scores of all the experts. Any `start` below the group's size gives the same result.
  [[nodiscard]] NARROWS_INLINE OrderedScore score_of_group(const OrderedScore* ordered, int group,
                                                           int start = 0) const {
    OrderedScore best = kUnavailable;
    OrderedScore second = kUnavailable;
    for (int i = start; i < start + group_size; ++i) {
      const OrderedScore value = ordered[group * group_size + (i < group_size ? i : i - group_size)];
      second = larger(second, smaller(best, value));
      best = larger(best, value);
    }
    if (group_score == GroupScore::kMax) return best;
    return ordered_score(score_of_sort_key(sort_key(best, 0)) + score_of_sort_key(sort_key(second, 0)));
  }

  [[nodiscard]] NARROWS_INLINE bool keeps_group(const OrderedScore* group_scores, int group) const {
    const SortKey own = sort_key(group_scores[group], group);
    int ahead = 0;
    for (int other = 0; other < num_groups; ++other) ahead += sort_key(group_scores[other], other) > own ? 1 : 0;
    return ahead < top_groups;
  }

  [[nodiscard]] NARROWS_INLINE float weight(float chosen_score, float chosen_sum) const {
    return (normalize ? chosen_score / (chosen_sum + 1e-20F) : chosen_score) * scale;
  }

  /// Writes a row's weights, once its ids are there.
  NARROWS_INLINE void store_weights(int64_t row, const float* scores) const {
    const int32_t* chosen = ids + row * top_k;
    float sum = 0;
    for (int i = 0; i < top_k; ++i) sum += chosen[i] < 0 ? 0 : scores[chosen[i]];
    for (int i = 0; i < top_k; ++i) {
      weights[row * top_k + i] = chosen[i] < 0 ? 0 : weight(scores[chosen[i]], sum);
    }
  }
};

}  // namespace narrows
