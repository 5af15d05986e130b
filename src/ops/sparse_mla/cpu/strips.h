// The vector work of sparse MLA on the CPU.
//
// Heads lie side by side in the lanes of vectors, 16 to a strip. Then both products multiply a vector of heads by one
// element of an entry, the softmax needs no sums across lanes, and a head's bits do not depend on its neighbours.
#pragma once

#include "cpu/dispatch.h"
#include "ops/sparse_mla/params.h"

namespace narrows {

inline constexpr int kStripHeads = 16;
/// The strips that share the decoding of a tile. More would overflow a level-2 cache of 512 KB.
inline constexpr int kGroupStrips = 4;
/// The vectors of sums that a product keeps in registers.
inline constexpr int kRegisterSums = 12;
inline constexpr int kTileEntries = 4 * kRegisterSums;

using StripRow = float[kStripHeads];

/// A softmax over some of a row's terms. Both sums are relative to exp(largest), and `largest` is never -inf.
struct alignas(64) StripSoftmax {
  StripRow largest;
  StripRow total;
  StripRow sums[round_up(kMlaValueDims, kRegisterSums)];
};

/// One thread's memory.
struct alignas(64) StripWorkspace {
  /// An odd number of cache lines, so that a column of the tile does not crowd into a few sets.
  static constexpr int kEntryStride = kMlaMostDims + 16;

  float entries[kTileEntries][kEntryStride];
  StripRow weights[kTileEntries];
  StripRow queries[kGroupStrips][kMlaMostDims];
  StripSoftmax whole[kGroupStrips];
  StripSoftmax segment[kGroupStrips];
};

/// Up to kGroupStrips strips of one row.
struct HeadGroup {
  int64_t row;
  MlaRowView view;
  int first_head;
  int heads;

  [[nodiscard]] NARROWS_INLINE int strips() const { return static_cast<int>(ceil_div(heads, kStripHeads)); }
};

/// Each pointer to StripSoftmax is to one for every strip of the group.
struct StripKernels {
  void (*load_queries)(const SparseMlaParams& params, const HeadGroup& group, StripWorkspace& space);
  /// Over the terms `first` to `end` - 1, of which those of `kv` come first. The queries are loaded.
  void (*attend)(const SparseMlaParams& params, const HeadGroup& group, int64_t first, int64_t end,
                 StripWorkspace& space, StripSoftmax* softmax);
  void (*merge)(const HeadGroup& group, const StripSoftmax* from, StripSoftmax* into);
  /// Adds the sinks, and writes `out` and `lse`.
  void (*finish)(const SparseMlaParams& params, const HeadGroup& group, const StripSoftmax* softmax);
};

template <cpu::Isa kIsa>
StripKernels strip_kernels();

}  // namespace narrows
