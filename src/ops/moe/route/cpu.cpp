// A row is padded to whole vectors, with experts that score nothing and cannot be chosen.
#include "cpu/vector_formats.h"
#include "cpu/vector_math.h"
#include "ops/moe/route/kernels.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;
using simd::I32;
using simd::kLanes;
using simd::U32;

class Row {
 public:
  Row(const RouteParams& params, int64_t row)
      : params_(params), row_(row), vectors_(ceil_div(params.experts, kLanes)) {}

  void route() {
    load_logits();
    score();
    int32_t* ids = params_.ids + row_ * params_.top_k;
    if (params_.is_hashed(row_)) {
      for (int i = 0; i < params_.top_k; ++i) ids[i] = params_.hashed_expert(row_, i);
    } else {
      order(params_.bias_of(row_));
      if (params_.drops_groups()) drop_groups();
      for (int i = 0; i < params_.top_k; ++i) ids[i] = take_best();
    }
    params_.store_weights(row_, scores());
  }

 private:
  static constexpr int64_t kMaxVectors = kMaxRoutedExperts / kLanes;

  float* scores() { return reinterpret_cast<float*>(scores_); }
  OrderedScore* ordered() { return reinterpret_cast<OrderedScore*>(ordered_); }
  [[nodiscard]] int64_t whole_vectors() const { return params_.experts / kLanes; }

  void load_logits() {
    scores_[vectors_ - 1] = simd::broadcast(-bits_float(kInfinityBits));
    for (int64_t v = 0; v < whole_vectors(); ++v) {
      scores_[v] = simd::load_floats(params_.logits, params_.dtype, row_ * params_.stride + v * kLanes);
    }
    for (auto expert = static_cast<int>(whole_vectors() * kLanes); expert < params_.experts; ++expert) {
      scores()[expert] = params_.logit(row_, expert);
    }
  }

  void score() {
    if (params_.scoring == Scoring::kSoftmax) return softmax();
    for (int64_t v = 0; v < vectors_; ++v) {
      scores_[v] = params_.scoring == Scoring::kSigmoid ? simd::sigmoid(scores_[v])
                                                        : simd::square_root(simd::softplus(scores_[v]));
    }
  }

  void softmax() {
    F32 maxima = simd::broadcast(-bits_float(kInfinityBits));
    for (int64_t v = 0; v < vectors_; ++v) maxima = scores_[v] > maxima ? scores_[v] : maxima;
    float maximum = maxima[0];
    for (int lane = 1; lane < kLanes; ++lane) maximum = larger(maximum, maxima[lane]);
    F32 sums = {};
    for (int64_t v = 0; v < vectors_; ++v) sums += scores_[v] = simd::exponential(scores_[v] - maximum);
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    for (int64_t v = 0; v < vectors_; ++v) scores_[v] /= sum;
  }

  void order(const float* bias) {
    ordered_[vectors_ - 1] = simd::broadcast(kUnavailable);
    for (int64_t v = 0; v < whole_vectors(); ++v) {
      const F32 values = bias == nullptr ? scores_[v] : scores_[v] + simd::load<F32>(bias + v * kLanes);
      const auto sizes = bits_as<U32>(simd::magnitudes(values));
      const U32 ordered_bits = bits_as<I32>(values) < 0 ? kSignBit - sizes : kSignBit + sizes;
      ordered_[v] = simd::are_nan(values) ? simd::broadcast(choice_score(bits_float(kNanBits))) : ordered_bits;
    }
    for (int64_t expert = whole_vectors() * kLanes; expert < params_.experts; ++expert) {
      ordered()[expert] = choice_score(scores()[expert] + (bias == nullptr ? 0 : bias[expert]));
    }
  }

  void drop_groups() {
    OrderedScore groups[kMaxRoutedExperts];
    for (int group = 0; group < params_.num_groups; ++group) groups[group] = params_.score_of_group(ordered(), group);
    for (int group = 0; group < params_.num_groups; ++group) {
      if (params_.keeps_group(groups, group)) continue;
      memset(ordered() + int64_t{group} * params_.group_size, kUnavailable, params_.group_size * sizeof(OrderedScore));
    }
  }

  int32_t take_best() {
    U32 bests = {};
    U32 vectors = {};
    for (uint32_t v = 0; v < vectors_; ++v) {
      vectors = ordered_[v] > bests ? simd::broadcast(v) : vectors;
      bests = ordered_[v] > bests ? ordered_[v] : bests;
    }
    SortKey best = kEmptySortKey;
    for (int lane = 0; lane < kLanes; ++lane) best = larger(best, sort_key(bests[lane], vectors[lane] * kLanes + lane));
    ordered()[index_of_sort_key(best)] = kUnavailable;
    return index_of_sort_key(best);
  }

  F32 scores_[kMaxVectors];
  U32 ordered_[kMaxVectors];
  const RouteParams& params_;
  int64_t row_;
  int64_t vectors_;
};

}  // namespace

template <>
void route_row_cpu<cpu::Isa::NARROWS_ISA>(const RouteParams& params, int64_t row) {
  Row(params, row).route();
}

}  // namespace narrows
