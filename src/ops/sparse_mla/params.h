// What every sparse MLA kernel receives.
#pragma once

#include <cstdint>

#include "ops/sparse_mla/addressing.h"

namespace narrows {

/// An entry's value is its first dimensions.
inline constexpr int kMlaValueDims = 512;
inline constexpr int kMlaMostDims = 576;
inline constexpr int kMlaMostHeads = 128;
inline constexpr int kMlaMostTopK = 8192;
/// Of `q` and `out`, in bytes.
inline constexpr int kMlaAlignment = 16;

/// The size of a call, as far as the host knows it.
struct MlaWork {
  int64_t rows = 0;       // At least 1.
  int64_t sequences = 0;  // 1 in slot mode.
  int32_t heads = 0;
  int32_t dims = 0;  // 512 or 576.
  bool slot_mode = false;
  bool batch_invariant = false;
  /// The most terms that a row can take from each cache: the width of its indices, or of a window, or else kMaxKeys.
  /// 0 for an absent cache.
  int32_t most_kv_terms = 0;
  int32_t most_compressed_terms = 0;
};

/// What a row sees, within the bounds of both caches. A padding row sees nothing.
struct MlaRowView {
  int32_t sequence = -1;
  EntryRange kv;
  EntryRange compressed;

  [[nodiscard]] NARROWS_INLINE bool is_padding() const { return sequence < 0; }
};

/// All arrays but the caches are contiguous, with the row axes merged.
struct SparseMlaParams {
  MlaWork work;
  DType dtype = DType::kBFloat16;  // Of `q`, `out` and plain caches.
  const uint16_t* q = nullptr;     // [rows, heads, dims]
  float softmax_scale = 0;
  const float* sinks = nullptr;  // [heads], or null.
  MlaSource kv;
  MlaSource compressed;

  /// The plan, which may hold anything. Read it through `view`. Slot mode does not use it.
  const MlaRowMask* masks = nullptr;

  uint16_t* out = nullptr;  // [rows, heads, kMlaValueDims]
  float* lse = nullptr;     // [rows, heads]

  [[nodiscard]] NARROWS_INLINE MlaRowView view(int64_t row) const {
    const MlaRowMask mask = work.slot_mode ? MlaRowMask{0, {0, INT32_MAX}, INT32_MAX} : masks[row];
    if (mask.sequence < 0 || mask.sequence >= work.sequences) return {};
    return {mask.sequence, EntryRange::within(mask.kv.first, mask.kv.end, kv.capacity(mask.sequence)),
            EntryRange::within(0, mask.compressed_end, compressed.capacity(mask.sequence))};
  }

  /// The logit of the softmax term whose value is zero. It is -inf in a padding row.
  [[nodiscard]] NARROWS_INLINE float sink(const MlaRowView& seen, int head) const {
    return sinks == nullptr || seen.is_padding() ? bits_float(kSignBit | kInfinityBits) : sinks[head];
  }
};

}  // namespace narrows
