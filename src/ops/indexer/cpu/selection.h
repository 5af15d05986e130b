// The largest ranks of a stream, exactly, in bounded memory and in linear time whatever their order.
#pragma once

#include <cstdint>
#include <span>

#include "formats/ranking.h"

namespace narrows {

/// Ranks above a bar are appended to a buffer. When that is full it is cut down to the best `keep`, and the bar rises
/// to the least of them. Ranks stay in the order in which they came.
class Selection {
 public:
  /// The ranks of memory that a selection works in.
  static int64_t memory_size(int64_t keep) { return 2 * capacity(keep); }

  Selection(int64_t keep, SortKey* memory) : keep_(keep), ranks_(memory) {}

  /// Offers rank_at(0) to rank_at(count - 1).
  template <class RankAt>
  void offer(int64_t count, RankAt rank_at) {
    for (int64_t next = 0; next < count;) {
      if (size_ == capacity(keep_)) cut();
      const int64_t last = smaller(count, next + capacity(keep_) - size_);
      const SortKey bar = bar_;
      SortKey* end = ranks_ + size_;
      for (; next < last; ++next) {
        const SortKey rank = rank_at(next);
        *end = rank;
        end += rank > bar ? 1 : 0;
      }
      size_ = end - ranks_;
    }
  }

  /// The best `keep` of all that were offered, or all of them if they are fewer.
  std::span<SortKey> best() {
    cut();
    return {ranks_, static_cast<size_t>(size_)};
  }

 private:
  /// A cut reads the whole buffer, so it must free a good share of it.
  static int64_t capacity(int64_t keep) { return 2 * keep + 512; }

  void cut();

  int64_t keep_;
  SortKey* ranks_;
  int64_t size_ = 0;
  SortKey bar_ = kEmptySortKey;
};

}  // namespace narrows
