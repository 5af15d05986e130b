// Maps scores to unsigned integers with the same order, for radix selection and sorting on the host and the GPU.
#pragma once

#include <cstdint>

#include "formats/floats.h"

namespace narrows {

/// Rises with the score. NaN is below -inf, and -0 equals +0.
using OrderedScore = uint32_t;
/// Above that of any score. The newest candidate gets it, so that it is always selected.
inline constexpr OrderedScore kMaxOrderedScore = UINT32_MAX;

NARROWS_INLINE OrderedScore ordered_score(float score) {
  const uint32_t magnitude = magnitude_bits(score);
  const OrderedScore ordered = float_bits(score) == magnitude ? kSignBit + magnitude : kSignBit - magnitude;
  return is_nan(score) ? 0 : ordered;
}

/// An OrderedScore in the high word and the complement of an index in the low one. The larger key wins, so ties go to
/// the lower index, and no two keys of a row are equal.
using SortKey = uint64_t;
/// Below every real key.
inline constexpr SortKey kEmptySortKey = 0;

NARROWS_INLINE SortKey sort_key(OrderedScore score, int64_t index) {
  return (SortKey{score} << 32) | ~static_cast<uint32_t>(index);
}

/// -1 for kEmptySortKey.
NARROWS_INLINE int32_t index_of_sort_key(SortKey key) { return static_cast<int32_t>(~static_cast<uint32_t>(key)); }

/// -inf for kEmptySortKey.
NARROWS_INLINE float score_of_sort_key(SortKey key) {
  const auto ordered = static_cast<OrderedScore>(key >> 32);
  if (ordered == 0) return bits_float(key == kEmptySortKey ? kSignBit | kInfinityBits : kNanBits);
  return bits_float(ordered >= kSignBit ? ordered - kSignBit : kSignBit | (kSignBit - ordered));
}

}  // namespace narrows
