#include "ops/indexer/cpu/selection.h"

#include <array>
#include <bit>

namespace narrows {
namespace {

/// Copies the ranks from `low` to `low + width` in order, with no branch to mispredict. `to` may be `from`.
int64_t keep_between(const SortKey* from, int64_t count, SortKey low, SortKey width, SortKey* to) {
  int64_t kept = 0;
  for (int64_t index = 0; index < count; ++index) {
    const SortKey rank = from[index];
    to[kept] = rank;
    kept += rank - low <= width ? 1 : 0;
  }
  return kept;
}

/// The rank in place number `place`, from 1, among different ranks. Each round spreads the range that is left over 256
/// buckets and goes on with one, so there are at most eight, however close the scores are.
SortKey rank_in_place(const SortKey* ranks, int64_t count, int64_t place, SortKey* spare) {
  constexpr int kDigitBits = 8;
  while (count > 1) {
    SortKey low = ranks[0];
    SortKey high = low;
    for (int64_t index = 1; index < count; ++index) {
      low = smaller(low, ranks[index]);
      high = larger(high, ranks[index]);
    }
    const int shift = larger(static_cast<int>(std::bit_width(high - low)) - kDigitBits, 0);
    std::array<int32_t, 1 << kDigitBits> sizes{};
    for (int64_t index = 0; index < count; ++index) ++sizes[(ranks[index] - low) >> shift];
    SortKey bucket = (high - low) >> shift;
    for (; sizes[bucket] < place; --bucket) place -= sizes[bucket];
    low += bucket << shift;
    count = keep_between(ranks, count, low, smaller((SortKey{1} << shift) - 1, high - low), spare);
    ranks = spare;
  }
  return ranks[0];
}

}  // namespace

void Selection::cut() {
  if (size_ <= keep_) return;
  bar_ = rank_in_place(ranks_, size_, keep_, ranks_ + capacity(keep_));
  size_ = keep_between(ranks_, size_, bar_, ~bar_, ranks_);
}

}  // namespace narrows
