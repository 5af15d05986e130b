// Exact top-k over sort keys that arrive in batches, in bounded memory, and in linear time whatever their order.
#pragma once

#include <cstdint>
#include <span>

#include "formats/ranking.h"

namespace narrows {

/// Sort keys above a threshold are appended to a buffer. When that is full, radix select prunes it to the best k, and
/// the threshold rises to the least of them. They stay in their order of arrival.
class StreamingTopK {
 public:
  /// The size of the `memory` that the constructor takes, in sort keys.
  static int64_t memory_size(int64_t k) { return 2 * capacity(k); }

  StreamingTopK(int64_t k, SortKey* memory) : k_(k), buffer_(memory) {}

  /// Pushes sort_key_at(0) to sort_key_at(count - 1).
  template <class SortKeyAt>
  void push(int64_t count, SortKeyAt sort_key_at) {
    for (int64_t next = 0; next < count;) {
      if (size_ == capacity(k_)) prune();
      const int64_t last = smaller(count, next + capacity(k_) - size_);
      const SortKey threshold = threshold_;
      SortKey* end = buffer_ + size_;
      for (; next < last; ++next) {
        const SortKey key = sort_key_at(next);
        *end = key;
        end += key > threshold ? 1 : 0;
      }
      size_ = end - buffer_;
    }
  }

  /// The best k of all that were pushed, or all of them if they are fewer.
  std::span<SortKey> best() {
    prune();
    return {buffer_, static_cast<size_t>(size_)};
  }

 private:
  /// Pruning reads the whole buffer, so it must free a good part of it.
  static int64_t capacity(int64_t k) { return 2 * k + 512; }

  void prune();

  int64_t k_;
  SortKey* buffer_;
  int64_t size_ = 0;
  SortKey threshold_ = kEmptySortKey;
};

}  // namespace narrows
