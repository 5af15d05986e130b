#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "ops/moe/route/kernels.h"

namespace narrows {
namespace {

std::vector<float> row_scores(const RouteParams& params, int64_t row) {
  std::vector<float> values(params.experts);
  for (int expert = 0; expert < params.experts; ++expert) values[expert] = params.logit(row, expert);
  const float maximum = *std::max_element(values.begin(), values.end());
  for (float& value : values) value = params.score(value, maximum);
  if (params.scoring == Scoring::kSoftmax) {
    const auto sum = static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0));
    for (float& value : values) value /= sum;
  }
  return values;
}

/// The experts of the kept groups, the best first.
std::vector<SortKey> ranked_experts(const RouteParams& params, const std::vector<float>& scores, const float* bias) {
  std::vector<OrderedScore> ordered(params.experts);
  for (int expert = 0; expert < params.experts; ++expert) {
    ordered[expert] = choice_score(scores[expert] + (bias == nullptr ? 0 : bias[expert]));
  }
  std::vector<OrderedScore> groups(params.num_groups);
  for (int group = 0; group < params.num_groups; ++group) groups[group] = params.score_of_group(ordered.data(), group);
  std::vector<SortKey> keys;
  for (int expert = 0; expert < params.experts; ++expert) {
    if (params.keeps_group(groups.data(), expert / params.group_size))
      keys.push_back(sort_key(ordered[expert], expert));
  }
  std::sort(keys.begin(), keys.end(), std::greater());
  return keys;
}

}  // namespace

void route_row_reference(const RouteParams& params, int64_t row) {
  const std::vector<float> scores = row_scores(params, row);
  const std::vector<SortKey> keys = ranked_experts(params, scores, params.bias_of(row));
  for (int i = 0; i < params.top_k; ++i) {
    params.ids[row * params.top_k + i] =
        params.is_hashed(row) ? params.hashed_expert(row, i) : index_of_sort_key(keys[i]);
  }
  params.store_weights(row, scores.data());
}

}  // namespace narrows
