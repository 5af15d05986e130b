// Quantizes weights whose scales are narrow floats, which a checkpoint holds exactly. Both devices give the same bits.
#pragma once

#include <cstdint>

#include "formats/scales.h"
#include "ops/weight/int4_search.h"

namespace narrows {

/// The values that a scale may take: the multiples of `quantum` from `lowest` to `highest` that have at most
/// `fraction_bits`. `quantum` is a normal power of two.
struct ScaleGrid {
  int fraction_bits;
  float quantum;
  float lowest;
  float highest;

  [[nodiscard]] NARROWS_INLINE uint32_t last_place() const { return 1U << (23 - fraction_bits); }

  [[nodiscard]] NARROWS_INLINE float round_up(float value) const {
    const float bounded = clamped(value, lowest, highest);
    const float narrow = bits_float((float_bits(bounded) + last_place() - 1) & ~(last_place() - 1));
    const float quanta = narrow / quantum;
    if (quanta >= power_of_two(fraction_bits)) return narrow;
    const auto nearest = static_cast<float>(round_to_int(quanta));
    return (nearest < quanta ? nearest + 1 : nearest) * quantum;
  }

  /// To the nearest value, or among subnormal ones the next.
  [[nodiscard]] NARROWS_INLINE float round(float value) const {
    return round_up(bits_float((float_bits(value) + last_place() / 2) & ~(last_place() - 1)));
  }
};

/// Call n finds the largest magnitude in row n, which is not finite unless the whole row is.
struct RowAmax {
  FloatRows w;
  float* amax;

  NARROWS_INLINE void operator()(int64_t n) const {
    uint32_t largest = 0;
    for (int64_t k = 0; k < w.columns; ++k) largest = larger(largest, magnitude_bits(w.at(n, k)));
    amax[n] = bits_float(largest);
  }
};

/// Rounds a magnitude as encode_e2m1 does, with no branch. The anchor's last place is E2M1's, so adding it rounds.
struct E2M1Rounding {
  float anchor;
  float sum;

  NARROWS_INLINE explicit E2M1Rounding(float magnitude) {
    const uint32_t bounded = smaller(float_bits(magnitude), float_bits(6));
    anchor = bits_float(larger(bounded & kInfinityBits, float_bits(1)) + (22U << 23));
    sum = bits_float(bounded) + anchor;
  }

  [[nodiscard]] NARROWS_INLINE float value() const { return sum - anchor; }
  [[nodiscard]] NARROWS_INLINE uint32_t code() const {
    return float_bits(sum) - float_bits(anchor) + ((float_bits(anchor) - float_bits(0x1p22F)) >> 22);
  }
};

/// What the groups of a row have in common. `scale` is a power of two.
struct RowRule {
  float scale;
  ScaleGrid grid;
};

/// A per-channel weight counts as one group a row.
struct GroupJob {
  FloatRows w;
  int64_t group_size;
  const RowRule* rules;
  /// As in SearchInt4Group.
  const float* importance;
  int8_t* values;
  float* group_scale;
  /// Null for symmetric codes.
  int8_t* zero_point;
};

/// Each call encodes one group. Four-bit codes take the first of several scales that has the least weighted squared
/// error, and int8 the smallest that clips nothing.
template <CodeType kType>
struct QuantizeGroup {
  static constexpr bool kIsInteger = is_integer(kType);
  static constexpr int kCandidates = kIsInteger ? 16 : 8;
  static constexpr float kHighest = code_limit(kType);
  static constexpr float kLowest = kIsInteger ? -kHighest - 1 : -kHighest;

  GroupJob job;

  struct Group {
    int64_t n;
    int64_t first;
    RowRule rule;
    /// These include zero, and are over the row's scale.
    float least;
    float most;
    float mean_magnitude;
  };

  NARROWS_INLINE void operator()(int64_t index) const {
    const Group group = measure(index);
    int best = 0;
    if constexpr (kType != CodeType::kInt8) best = best_candidate(group);
    const float scale = candidate(group, best);
    const float zero = zero_point_for(group, scale);
    const float step = scale * group.rule.scale;
    for (int64_t k = group.first; k < group.first + job.group_size; ++k) {
      const float value = job.w.at(group.n, k) / step;
      int8_t& code = job.values[group.n * job.w.columns + k];
      if constexpr (kIsInteger) {
        code = static_cast<int8_t>(nearest(value, zero) + zero);
      } else {
        code = static_cast<int8_t>(E2M1Rounding(fabsf(value)).code() | ((float_bits(value) & kSignBit) >> 28));
      }
    }
    job.group_scale[index] = scale;
    if (job.zero_point != nullptr) job.zero_point[index] = static_cast<int8_t>(zero);
  }

  [[nodiscard]] NARROWS_INLINE Group measure(int64_t index) const {
    const int64_t n = index * job.group_size / job.w.columns;
    Group group = {n, index * job.group_size % job.w.columns, job.rules[n], 0, 0, 0};
    const float inverse = 1 / group.rule.scale;
    const float share = 1 / static_cast<float>(job.group_size);
    for (int64_t k = group.first; k < group.first + job.group_size; ++k) {
      const float value = rounded_product(job.w.at(n, k), inverse);
      group.least = smaller(group.least, value);
      group.most = larger(group.most, value);
      group.mean_magnitude += rounded_product(fabsf(value), share);
    }
    return group;
  }

  /// The scales fall as `i` rises.
  [[nodiscard]] NARROWS_INLINE float candidate(const Group& group, int i) const {
    const ScaleGrid& grid = group.rule.grid;
    const float amax = larger(group.most, -group.least);
    if constexpr (kIsInteger) {
      constexpr float kSteps = kHighest - kLowest;
      const float symmetric =
          kType == CodeType::kInt8 ? amax / kHighest : larger(group.most / kHighest, group.least / kLowest);
      const float unclipped = job.zero_point != nullptr ? group.most / kSteps - group.least / kSteps : symmetric;
      return grid.round_up(kType == CodeType::kInt8 ? unclipped : unclipped * (static_cast<float>(34 - i) / 32));
    } else {
      // E2M1 has nothing between 4 and 6, so a fine grid does well to try the largest element at 4 too.
      const auto top = static_cast<int32_t>(float_bits(grid.round_up(amax / (grid.fraction_bits == 0 ? 6.0F : 4.0F))));
      const int32_t bits = top - i * static_cast<int32_t>(grid.last_place());
      return bits_float(static_cast<uint32_t>(larger(bits, static_cast<int32_t>(float_bits(grid.lowest)))));
    }
  }

  /// It centres the codes on the group.
  [[nodiscard]] NARROWS_INLINE float zero_point_for(const Group& group, float scale) const {
    if (job.zero_point == nullptr) return 0;
    const float centre = rounded_product(group.most / scale + group.least / scale, 0.5F);
    return static_cast<float>(round_to_int(clamped(-0.5F - centre, kLowest, kHighest)));
  }

  /// The nearest value of a code less the zero point. For E2M1, `value` is not negative.
  NARROWS_INLINE static float nearest(float value, float zero) {
    if constexpr (kIsInteger) {
      return static_cast<float>(round_to_int(clamped(value, kLowest - zero, kHighest - zero)));
    } else {
      return E2M1Rounding(value).value();
    }
  }

  /// The candidates are the inner loop, which the compiler vectorizes with no change to the order of any sum. All is in
  /// units of the first candidate, so that no square leaves float32's range.
  [[nodiscard]] NARROWS_INLINE int best_candidate(const Group& group) const {
    const float unit = candidate(group, 0);
    float errors[kCandidates] = {};
    float steps[kCandidates];
    float inverses[kCandidates];
    float zeros[kCandidates];
    for (int i = 0; i < kCandidates; ++i) {
      const float scale = candidate(group, i);
      steps[i] = scale / unit;
      inverses[i] = unit / scale;
      zeros[i] = kIsInteger ? zero_point_for(group, scale) : 0;
    }
    const float per_unit = 1 / (unit * group.rule.scale);
    const float least_weight = rounded_product(group.mean_magnitude / unit, 0.5F);
    for (int64_t k = group.first; k < group.first + job.group_size; ++k) {
      const float signed_value = rounded_product(job.w.at(group.n, k), per_unit);
      const float value = kIsInteger ? signed_value : fabsf(signed_value);
      const float weight = job.importance == nullptr ? fabsf(value) + least_weight : job.importance[k];
#ifndef __CUDACC__
#pragma GCC unroll 4  // GCC would unroll all of it first, and then not vectorize it.
#endif
      for (int i = 0; i < kCandidates; ++i) {
        const float error = rounded_product(nearest(rounded_product(value, inverses[i]), zeros[i]), steps[i]) - value;
        errors[i] += rounded_product(weight, rounded_product(error, error));
      }
    }
    int best = 0;
    float least = errors[0];
    for (int i = 1; i < kCandidates; ++i) {
      best = errors[i] < least ? i : best;
      least = smaller(least, errors[i]);
    }
    return best;
  }
};

/// As UnbiasInt4Row, for int4 codes under a row scale of 1: the group scales take the correction, and are rounded
/// again.
struct UnbiasGroupScales {
  /// A larger correction would blow up an outlier to make up for the elements that it has rounded to zero.
  static constexpr float kMaxCorrection = 1.0625F;

  GroupJob job;

  NARROWS_INLINE void operator()(int64_t n) const {
    const int64_t groups = job.w.columns / job.group_size;
    float* scales = job.group_scale + n * groups;
    float unit = 0;
    for (int64_t group = 0; group < groups; ++group) unit = larger(unit, scales[group]);
    const float per_unit = 1 / unit;
    float wanted = 0;
    float got = 0;
    for (int64_t group = 0; group < groups; ++group) {
      const int zero = job.zero_point == nullptr ? 0 : job.zero_point[n * groups + group];
      const float step = scales[group] / unit;
      for (int64_t k = group * job.group_size; k < (group + 1) * job.group_size; ++k) {
        const float value = rounded_product(job.w.at(n, k), per_unit);
        wanted += rounded_product(value, value);
        got += rounded_product(value, step * static_cast<float>(job.values[n * job.w.columns + k] - zero));
      }
    }
    const float correction = got > 0 ? smaller(wanted / got, kMaxCorrection) : 1;
    for (int64_t group = 0; group < groups; ++group)
      scales[group] = job.rules[n].grid.round(scales[group] * correction);
  }
};

}  // namespace narrows
