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

/// The loop body of indexer_plan: call i writes row i's view. A plan is made without the keys, so the kernels cut it to
/// their capacity.
struct IndexerPlanWriter {
  SequenceRows queries;
  const int32_t* seq_lens = nullptr;  // Null means as many tokens as `keys` can hold.
  IndexerKeys keys;
  bool causal = true;
  int64_t compress_ratio = 1;
  RowView* plan = nullptr;

  NARROWS_INLINE void operator()(int64_t row) const { plan[row] = view(row); }

  [[nodiscard]] NARROWS_INLINE RowView view(int64_t row) const {
    const RowLocation at = queries.locate(row);
    if (at.is_padding()) return {};
    const int64_t tokens = seq_lens == nullptr ? keys.capacity(at.sequence) * compress_ratio : seq_lens[at.sequence];
    const int64_t position = causal ? at.position(tokens) : tokens - 1;
    return {static_cast<int32_t>(at.sequence), static_cast<int32_t>(keys_up_to(position, compress_ratio)),
            static_cast<int32_t>(row - queries.first_row(at.sequence)), static_cast<int32_t>(at.later_rows)};
  }
};

}  // namespace narrows
