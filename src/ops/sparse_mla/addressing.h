// Which entries a row attends to, and where they lie, for the host and the GPU. All of it is safe on wild values.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "formats/cache_formats.h"

namespace narrows {

/// The entries from `first` up to `end`, with 0 ≤ first ≤ end.
struct EntryRange {
  int32_t first = 0;
  int32_t end = 0;

  [[nodiscard]] NARROWS_INLINE int32_t size() const { return end - first; }
  [[nodiscard]] NARROWS_INLINE bool contains(int32_t entry) const { return first <= entry && entry < end; }

  [[nodiscard]] NARROWS_INLINE static EntryRange within(int64_t first, int64_t end, int64_t capacity) {
    const auto last = clamped<int64_t>(end, 0, capacity);
    return {static_cast<int32_t>(clamped<int64_t>(first, 0, last)), static_cast<int32_t>(last)};
  }
};

/// What a row may see, whatever the caches can hold. A plan is one of these for each row.
struct alignas(16) MlaRowMask {
  int32_t sequence = -1;  // -1 in a padding row.
  EntryRange kv;
  int32_t compressed_end = 0;
};

struct EntryAddress {
  const uint8_t* data;
  const uint8_t* scales;  // Equal to `data` in a plain cache.
};

/// One of the two caches, and the indices into it. An absent one has no blocks, so no row sees any of it.
///
/// In slot mode it is paged and has no table, and there a cache [entries, W] has pages of one entry. Addresses are
/// only known to be multiples of 2 bytes in a plain cache, and of 4 bytes in a quantized one.
struct MlaSource : KeyBlocks {
  const uint8_t* data = nullptr;
  int64_t block_stride = 0;  // In bytes.
  CacheEncoding encoding = CacheEncoding::kPlain;
  PageLayout layout{};

  const int32_t* indices = nullptr;  // [rows, topk], or null.
  int32_t topk = 0;

  /// The length of a row's list of terms, the skipped ones included.
  [[nodiscard]] NARROWS_INLINE int32_t terms(const EntryRange& visible) const {
    return indices == nullptr || visible.size() == 0 ? visible.size() : topk;
  }

  /// The entry of one of those terms, or -1 if it is skipped.
  [[nodiscard]] NARROWS_INLINE int32_t entry(int64_t row, const EntryRange& visible, int32_t term) const {
    if (indices == nullptr) return visible.first + term;
    const int32_t index = indices[row * topk + term];
    return visible.contains(index) ? index : -1;
  }

  /// `entry` is visible.
  [[nodiscard]] NARROWS_INLINE EntryAddress address(int32_t sequence, int32_t entry) const {
    return address(locate(sequence, entry));
  }

  [[nodiscard]] NARROWS_INLINE EntryAddress address(const KeyLocation& at) const {
    const uint8_t* block = data + at.block * block_stride;
    return {block + layout.data(at.offset), block + layout.scales(at.offset)};
  }
};

/// Writes the masks of a call with sequences, a row at a time.
struct MlaMasks {
  SequenceRows queries;
  const int32_t* seq_lens = nullptr;  // Null means as many tokens as `kv` can hold.
  KeyBlocks kv;
  int64_t window_left = -1;  // Both are -1 to kMaxKeys.
  int64_t window_right = 0;
  const int32_t* compressed_seq_lens = nullptr;  // Null means seq_lens.
  int64_t compress_ratio = 1;
  bool compressed_causal = true;
  MlaRowMask* masks = nullptr;

  NARROWS_INLINE void operator()(int64_t row) const { masks[row] = mask(row); }

  [[nodiscard]] NARROWS_INLINE MlaRowMask mask(int64_t row) const {
    const RowLocation at = queries.locate(row);
    if (at.is_padding()) return {};
    const int64_t tokens = seq_lens == nullptr ? kv.capacity(at.sequence) : seq_lens[at.sequence];
    const int64_t position = at.position(tokens);
    const int64_t first = window_left < 0 ? 0 : position - window_left;
    const int64_t end = window_right < 0 ? tokens : smaller(tokens, position + window_right + 1);
    return {static_cast<int32_t>(at.sequence), EntryRange::within(first, end, kMaxKeys), compressed_end(at, tokens)};
  }

  [[nodiscard]] NARROWS_INLINE int32_t compressed_end(const RowLocation& at, int64_t tokens) const {
    const int64_t covered = compressed_seq_lens == nullptr ? tokens : compressed_seq_lens[at.sequence];
    return static_cast<int32_t>(keys_up_to(compressed_causal ? at.position(covered) : covered - 1, compress_ratio));
  }
};

}  // namespace narrows
