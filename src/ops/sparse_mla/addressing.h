// Which KV tokens a query row attends to, and their addresses, for the host and the GPU. Lengths, indices and page
// numbers are clamped or tested where they are read, so no value causes an out-of-bounds access.
//
// A row has a KV list in each cache: its top-k indices or, without indices, all its visible tokens in order. A listed
// token that is not visible, such as -1, is masked.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "formats/cache_formats.h"

namespace narrows {

/// The KV tokens in [first, end), with 0 ≤ first ≤ end.
struct TokenRange {
  int32_t first = 0;
  int32_t end = 0;

  [[nodiscard]] NARROWS_INLINE int32_t size() const { return end - first; }
  [[nodiscard]] NARROWS_INLINE bool contains(int32_t token) const { return first <= token && token < end; }

  [[nodiscard]] NARROWS_INLINE static TokenRange within(int64_t first, int64_t end, int64_t capacity) {
    const auto last = clamped<int64_t>(end, 0, capacity);
    return {static_cast<int32_t>(clamped<int64_t>(first, 0, last)), static_cast<int32_t>(last)};
  }
};

/// A row's attention mask, before it is cut to the caches' capacity. sparse_mla_plan writes one for each row.
struct alignas(16) MlaRowMask {
  int32_t sequence = -1;  // -1 in a padding row.
  TokenRange kv;
  int32_t compressed_end = 0;
};

struct TokenAddress {
  const uint8_t* data;
  const uint8_t* scales;  // Equal to `data` in a 16-bit cache.
};

/// One of the two caches, and the top-k indices into it. An absent cache has no blocks, so none of it is visible.
///
/// In slot mode it is paged with no block table, and a 2-D cache has pages of one token. Addresses are only known to be
/// 2-byte aligned in a 16-bit cache, and 4-byte aligned in a quantized one.
struct MlaSource : KeyBlocks {
  const uint8_t* data = nullptr;
  int64_t block_stride = 0;  // In bytes.
  CacheEncoding encoding = CacheEncoding::kPlain;
  PageLayout layout{};

  const int32_t* indices = nullptr;  // [rows, topk], or null.
  int32_t topk = 0;

  /// The length of a row's KV list, masked tokens included.
  [[nodiscard]] NARROWS_INLINE int32_t list_length(const TokenRange& visible) const {
    return indices == nullptr || visible.size() == 0 ? visible.size() : topk;
  }

  /// The token at `list_index` of that list, or -1 if it is masked.
  [[nodiscard]] NARROWS_INLINE int32_t token_at(int64_t row, const TokenRange& visible, int32_t list_index) const {
    if (indices == nullptr) return visible.first + list_index;
    const int32_t index = indices[row * topk + list_index];
    return visible.contains(index) ? index : -1;
  }

  /// `token` must be visible.
  [[nodiscard]] NARROWS_INLINE TokenAddress address(int32_t sequence, int32_t token) const {
    return address(locate(sequence, token));
  }

  [[nodiscard]] NARROWS_INLINE TokenAddress address(const KeyLocation& at) const {
    const uint8_t* block = data + at.block * block_stride;
    return {block + layout.data(at.offset), block + layout.scales(at.offset)};
  }
};

/// The loop body of sparse_mla_plan: call i writes row i's mask. Slot mode has no masks.
struct MlaMaskWriter {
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
    return {static_cast<int32_t>(at.sequence), TokenRange::within(first, end, kMaxKeys), compressed_end(at, tokens)};
  }

  [[nodiscard]] NARROWS_INLINE int32_t compressed_end(const RowLocation& at, int64_t tokens) const {
    const int64_t covered = compressed_seq_lens == nullptr ? tokens : compressed_seq_lens[at.sequence];
    return static_cast<int32_t>(keys_up_to(compressed_causal ? at.position(covered) : covered - 1, compress_ratio));
  }
};

}  // namespace narrows
