#include "ops/indexer/cpu/topk.h"

#include <array>
#include <bit>

namespace narrows {
namespace {

/// Copies the keys in [low, low + width] in order, with no branch to mispredict. `to` may be `from`.
int64_t keep_between(const SortKey* from, int64_t count, SortKey low, SortKey width, SortKey* to) {
  int64_t kept = 0;
  for (int64_t index = 0; index < count; ++index) {
    const SortKey key = from[index];
    to[kept] = key;
    kept += key - low <= width ? 1 : 0;
  }
  return kept;
}

/// The k-th largest of distinct keys, counting from 1. Each pass spreads the remaining range over 256 bins and goes on
/// with one of them, so there are at most eight passes however close the scores are.
SortKey radix_select(const SortKey* sort_keys, int64_t count, int64_t k, SortKey* spare) {
  constexpr int kDigitBits = 8;
  while (count > 1) {
    SortKey low = sort_keys[0];
    SortKey high = low;
    for (int64_t index = 1; index < count; ++index) {
      low = smaller(low, sort_keys[index]);
      high = larger(high, sort_keys[index]);
    }
    const int shift = larger(static_cast<int>(std::bit_width(high - low)) - kDigitBits, 0);
    std::array<int32_t, 1 << kDigitBits> histogram{};
    for (int64_t index = 0; index < count; ++index) ++histogram[(sort_keys[index] - low) >> shift];
    SortKey bin = (high - low) >> shift;
    for (; histogram[bin] < k; --bin) k -= histogram[bin];
    low += bin << shift;
    count = keep_between(sort_keys, count, low, smaller((SortKey{1} << shift) - 1, high - low), spare);
    sort_keys = spare;
  }
  return sort_keys[0];
}

}  // namespace

void StreamingTopK::prune() {
  if (size_ <= k_) return;
  threshold_ = radix_select(buffer_, size_, k_, buffer_ + capacity(k_));
  size_ = keep_between(buffer_, size_, threshold_, ~threshold_, buffer_);
}

}  // namespace narrows
