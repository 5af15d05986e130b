// The order of scores, ties to the lower index, as an order of integers, for the host and the GPU.
#pragma once

#include <cstdint>

#include "formats/floats.h"

namespace narrows {

/// Rises with the score. NaN is below -inf, and -0 equals +0.
using Grade = uint32_t;
/// Above that of any score: the grade of the newest candidate.
inline constexpr Grade kTopGrade = UINT32_MAX;

NARROWS_INLINE Grade grade_of(float score) {
  const uint32_t magnitude = magnitude_bits(score);
  const Grade grade = float_bits(score) == magnitude ? kSignBit + magnitude : kSignBit - magnitude;
  return is_nan(score) ? 0 : grade;
}

/// A grade above the complement of an index. The larger rank wins, and no two of a row are equal.
using Rank = uint64_t;
/// Below that of any key. It stands for an empty slot.
inline constexpr Rank kNoRank = 0;

NARROWS_INLINE Rank rank_of(Grade grade, int64_t index) { return (Rank{grade} << 32) | ~static_cast<uint32_t>(index); }

/// -1 for kNoRank.
NARROWS_INLINE int32_t ranked_index(Rank rank) { return static_cast<int32_t>(~static_cast<uint32_t>(rank)); }

/// -inf for kNoRank.
NARROWS_INLINE float ranked_score(Rank rank) {
  const auto grade = static_cast<Grade>(rank >> 32);
  if (grade == 0) return bits_float(rank == kNoRank ? kSignBit | kInfinityBits : kNanBits);
  return bits_float(grade >= kSignBit ? grade - kSignBit : kSignBit | (kSignBit - grade));
}

}  // namespace narrows
