// What every sparse MLA kernel receives.
#pragma once

#include <cstdint>

#include "ops/sparse_mla/addressing.h"

namespace narrows {

/// V is the first 512 dimensions of a KV token, and K is all of them.
inline constexpr int kMlaValueDims = 512;
inline constexpr int kMlaMaxDims = 576;
inline constexpr int kMlaMaxHeads = 128;
inline constexpr int kMlaMaxTopK = 8192;
/// Of `q` and `out`, in bytes.
inline constexpr int kMlaAlignment = 16;

/// The problem size, as far as the host knows it. Sequence lengths are on the device.
struct MlaProblem {
  int64_t rows = 0;       // At least 1.
  int64_t sequences = 0;  // 1 in slot mode.
  int32_t heads = 0;
  int32_t dims = 0;  // 512 or 576.
  bool slot_mode = false;
  bool batch_invariant = false;
  /// Upper bounds on a row's KV list in each cache: the top-k width, or the window's, or else kMaxKeys. 0 for an absent
  /// cache.
  int32_t max_kv_tokens = 0;
  int32_t max_compressed_tokens = 0;
};

/// The tokens visible to a row: its mask, cut to the capacity of both caches. A padding row sees none.
struct MlaRowView {
  int32_t sequence = -1;
  TokenRange kv;
  TokenRange compressed;

  [[nodiscard]] NARROWS_INLINE bool is_padding() const { return sequence < 0; }
};

/// All arrays but the caches are contiguous, with the row axes merged.
struct SparseMlaParams {
  MlaProblem problem;
  DType dtype = DType::kBFloat16;  // Of `q`, `out` and 16-bit caches.
  const uint16_t* q = nullptr;     // [rows, heads, dims]
  float softmax_scale = 0;
  const float* sinks = nullptr;  // [heads], or null.
  MlaSource kv;
  MlaSource compressed;

  /// From sparse_mla_plan. A caller may pass any bytes, so read it through `view`. Unused in slot mode.
  const MlaRowMask* masks = nullptr;

  uint16_t* out = nullptr;  // [rows, heads, kMlaValueDims]
  float* lse = nullptr;     // [rows, heads]

  [[nodiscard]] NARROWS_INLINE MlaRowView view(int64_t row) const {
    const MlaRowMask mask = problem.slot_mode ? MlaRowMask{0, {0, INT32_MAX}, INT32_MAX} : masks[row];
    if (mask.sequence < 0 || mask.sequence >= problem.sequences) return {};
    return {mask.sequence, TokenRange::within(mask.kv.first, mask.kv.end, kv.capacity(mask.sequence)),
            TokenRange::within(0, mask.compressed_end, compressed.capacity(mask.sequence))};
  }

  /// The attention sink: an extra logit that adds to the softmax's denominator only. -inf in a padding row.
  [[nodiscard]] NARROWS_INLINE float sink(const MlaRowView& view, int head) const {
    return sinks == nullptr || view.is_padding() ? bits_float(kSignBit | kInfinityBits) : sinks[head];
  }
};

}  // namespace narrows
