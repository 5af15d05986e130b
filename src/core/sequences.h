// Which sequence a query row belongs to, and where a sequence's keys lie, for the host and the GPU.
//
// Lengths and page numbers come from tensors that nobody has checked, so each is clamped where it is read.
#pragma once

#include <cstdint>

#include "core/fast_divmod.h"
#include "core/portable.h"

namespace narrows {

inline constexpr int64_t kMaxKeys = INT32_MAX;

/// The keys that are complete once the token at `position` exists.
NARROWS_INLINE int64_t keys_up_to(int64_t position, int64_t compress_ratio) {
  constexpr int64_t kPastAllKeys = int64_t{1} << 62;
  return (clamped<int64_t>(position, -1, kPastAllKeys) + 1) / compress_ratio;
}

struct RowLocation {
  int64_t sequence = -1;
  /// How many used rows of the sequence follow this one.
  int64_t later_rows = 0;

  [[nodiscard]] NARROWS_INLINE bool is_padding() const { return sequence < 0; }

  /// In a sequence of `tokens`, which ends with its used rows. It may be negative.
  [[nodiscard]] NARROWS_INLINE int64_t position(int64_t tokens) const { return tokens - 1 - later_rows; }
};

/// The rows of packed or batched queries.
struct SequenceRows {
  int64_t rows = 0;
  int64_t sequences = 0;
  const int32_t* starts = nullptr;  // [B + 1] for packed queries, and otherwise null.
  const int32_t* q_lens = nullptr;  // Null means all rows.

  [[nodiscard]] NARROWS_INLINE int64_t first_row(int64_t sequence) const {
    return starts == nullptr ? sequence * (rows / sequences) : clamped<int64_t>(starts[sequence], 0, rows);
  }

  /// The last sequence that starts at or before the row.
  [[nodiscard]] NARROWS_INLINE int64_t sequence_of(int64_t row) const {
    if (starts == nullptr) return row / (rows / sequences);
    int64_t low = 0;
    for (int64_t high = sequences; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (starts[middle] <= row ? low : high) = middle;
    }
    return low;
  }

  [[nodiscard]] NARROWS_INLINE RowLocation locate(int64_t row) const {
    if (sequences == 0) return {};
    const int64_t sequence = sequence_of(row);
    const int64_t index = row - first_row(sequence);
    const int64_t owned = first_row(sequence + 1) - first_row(sequence);
    const int64_t used = q_lens == nullptr ? owned : smaller<int64_t>(q_lens[sequence], owned);
    return index < 0 || index >= used ? RowLocation{} : RowLocation{sequence, used - 1 - index};
  }
};

struct KeyLocation {
  int64_t block;
  int64_t offset;  // Of the key in its block.
};

/// Keys lie in blocks of `block_keys`: pages, or a block for each batched sequence, or one block of all packed keys.
struct KeyBlocks {
  int64_t blocks = 0;
  int64_t block_keys = 0;

  bool paged = false;
  FastDivmod page_size{1};
  /// [B, table_width]. Without it, every sequence has all the pages, in order.
  const int32_t* block_table = nullptr;
  int64_t table_width = 0;
  const int32_t* starts = nullptr;  // [B + 1] for packed keys, and otherwise null.

  [[nodiscard]] NARROWS_INLINE int64_t start(int64_t sequence) const {
    return starts == nullptr ? 0 : clamped<int64_t>(starts[sequence], 0, block_keys);
  }

  [[nodiscard]] NARROWS_INLINE int64_t capacity(int64_t sequence) const {
    if (starts != nullptr) return larger<int64_t>(start(sequence + 1) - start(sequence), 0);
    return blocks == 0 ? 0 : smaller(paged ? table_width * block_keys : block_keys, kMaxKeys);
  }

  /// `key` is below the sequence's capacity.
  [[nodiscard]] NARROWS_INLINE KeyLocation locate(int64_t sequence, int64_t key) const {
    if (block_table == nullptr) return locate(sequence, key, 0);
    return locate(sequence, key, block_table[sequence * table_width + page_size.divide(static_cast<int>(key))]);
  }

  /// The same, given what the block table holds for the key's page, if there is a table.
  [[nodiscard]] NARROWS_INLINE KeyLocation locate(int64_t sequence, int64_t key, int32_t listed_block) const {
    if (!paged) return {starts == nullptr ? sequence : 0, start(sequence) + key};
    const int page = page_size.divide(static_cast<int>(key));
    const int64_t block = block_table == nullptr ? page : clamped<int64_t>(listed_block, 0, blocks - 1);
    return {block, static_cast<int>(key) - page * page_size.value()};
  }
};

}  // namespace narrows
