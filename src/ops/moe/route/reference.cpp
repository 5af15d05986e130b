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
  const float largest = *std::max_element(values.begin(), values.end());
  for (float& value : values) value = params.score(value, largest);
  if (params.scoring == Scoring::kSoftmax) {
    const auto sum = static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0));
    for (float& value : values) value /= sum;
  }
  return values;
}

/// The experts of the kept groups, the best first.
std::vector<SortKey> ranked_experts(const RouteParams& params, const std::vector<float>& scores, const float* bias) {
  std::vector<OrderedScore> grades(params.experts);
  for (int expert = 0; expert < params.experts; ++expert) {
    grades[expert] = choice_grade(scores[expert] + (bias == nullptr ? 0 : bias[expert]));
  }
  std::vector<OrderedScore> groups(params.num_groups);
  for (int group = 0; group < params.num_groups; ++group) groups[group] = params.group_grade(grades.data(), group);
  std::vector<SortKey> ranks;
  for (int expert = 0; expert < params.experts; ++expert) {
    if (params.keeps_group(groups.data(), expert / params.group_size))
      ranks.push_back(sort_key(grades[expert], expert));
  }
  std::sort(ranks.begin(), ranks.end(), std::greater());
  return ranks;
}

}  // namespace

void route_row_reference(const RouteParams& params, int64_t row) {
  const std::vector<float> scores = row_scores(params, row);
  const std::vector<SortKey> ranks = ranked_experts(params, scores, params.bias_of(row));
  for (int place = 0; place < params.top_k; ++place) {
    params.ids[row * params.top_k + place] =
        params.is_hashed(row) ? params.hashed_expert(row, place) : index_of_sort_key(ranks[place]);
  }
  params.store_weights(row, scores.data());
}

}  // namespace narrows
