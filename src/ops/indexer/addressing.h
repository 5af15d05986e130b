// Which keys a query row sees, and their addresses, for the host and the GPU.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "narrows/tensor.h"

namespace narrows {

/// A row sees the first `visible` keys of its sequence. indexer_plan writes one of these for each row.
struct alignas(16) RowView {
  int32_t sequence = 0;
  int32_t visible = 0;
  /// The sequence's used rows before and after this one. The GPU forms its query tiles from them.
  int32_t earlier_rows = 0;
  int32_t later_rows = 0;
};

/// Keys that are consecutive in memory.
struct KeyRun {
  const uint8_t* codes;
  int64_t scale_index;
  int64_t length;
};

struct IndexerKeys : KeyBlocks {
  const uint8_t* codes = nullptr;
  int64_t key_bytes = 0;
  int64_t block_stride = 0;

  /// Both strides count elements, and are 0 if all keys share a scale.
  const void* scale = nullptr;
  DType scale_dtype = DType::kFloat32;
  int64_t scale_block_stride = 0;
  int64_t scale_key_stride = 0;

  /// From `key`, which is below the sequence's capacity, to the end of its block.
  [[nodiscard]] NARROWS_INLINE KeyRun run(int64_t sequence, int64_t key) const {
    const auto [block, offset] = locate(sequence, key);
    return {codes + block * block_stride + offset * key_bytes, block * scale_block_stride + offset * scale_key_stride,
            block_keys - offset};
  }
};

/// A call's lengths, from which a kernel works out what a row sees.
struct RowLengths {
  SequenceRows queries;               // At most INT32_MAX rows.
  FastDivmod rows_per_sequence;       // Exact for batched queries, and the average for packed ones.
  const int32_t* seq_lens = nullptr;  // Null means as many tokens as the keys can hold.
  bool causal = true;
  FastDivmod compress_ratio;
  int capacity = INT32_MAX;  // Of every sequence, unless the keys are packed.

  /// It first tries the sequence that the row would be in if all had as many rows. In decode that is right, and takes
  /// one round of loads where the search takes many.
  [[nodiscard]] NARROWS_INLINE RowView view(int row, const KeyBlocks& keys) const {
    const int guess = smaller(rows_per_sequence.divide(row), static_cast<int>(queries.sequences) - 1);
    if (guess < 0) return {};
    const RowView guessed = view_in(guess, row, keys);
    if (guessed.visible > 0 || queries.starts == nullptr) return guessed;
    return view_in(static_cast<int>(queries.sequence_of(row)), row, keys);
  }

  [[nodiscard]] NARROWS_INLINE int first_row(int sequence) const {
    if (queries.starts == nullptr) return sequence * rows_per_sequence.value();
    return clamped(queries.starts[sequence], 0, static_cast<int>(queries.rows));
  }

  [[nodiscard]] NARROWS_INLINE int capacity_of(int sequence, const KeyBlocks& keys) const {
    return keys.starts == nullptr ? capacity : static_cast<int>(keys.capacity(sequence));
  }

  /// An empty view unless the row is a used one of this sequence.
  [[nodiscard]] NARROWS_INLINE RowView view_in(int sequence, int row, const KeyBlocks& keys) const {
    const int tokens = seq_lens == nullptr ? 0 : seq_lens[sequence];
    const int allowed = queries.q_lens == nullptr ? INT32_MAX : queries.q_lens[sequence];
    const int stored = capacity_of(sequence, keys);
    const int first = first_row(sequence);
    const int used = smaller(allowed, first_row(sequence + 1) - first);
    const int earlier = row - first;
    const bool is_used = earlier >= 0 && earlier < used;
    const int later = is_used ? used - 1 - earlier : 0;
    const int unseen = causal ? later : 0;
    int visible = smaller(compress_ratio.divide(larger(tokens, unseen) - unseen), stored);
    if (seq_lens == nullptr) {
      const int unseen_keys = unseen == 0 ? 0 : compress_ratio.divide(unseen - 1) + 1;
      visible = larger(stored - unseen_keys, 0);
    }
    return is_used ? RowView{sequence, visible, earlier, later} : RowView{};
  }
};

/// The loop body of indexer_plan: call i writes row i's view. A plan may be made without the keys, so the kernels cut
/// it to their capacity.
struct IndexerPlanWriter {
  RowLengths lengths;
  KeyBlocks keys;
  RowView* plan = nullptr;

  NARROWS_INLINE void operator()(int64_t row) const { plan[row] = lengths.view(static_cast<int>(row), keys); }
};

}  // namespace narrows
