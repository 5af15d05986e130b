// The part of the CPU's indexer that is compiled once for each instruction set: from codes to grades.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "ops/indexer/params.h"

namespace narrows {

/// One row's heads, laid out for the vectors of one instruction set. Heads that do not exist are zero.
struct alignas(64) PreparedQuery {
  uint32_t words[kMaxHeads * kHeadSize];
  /// What the sums of each group start from.
  uint32_t starts[kMxGroups][kMaxHeads];
  float mx_scales[kMxGroups][kMaxHeads];
  /// With every factor that can leave the max.
  float weights[kMaxHeads];
};

/// Keys of one row, from anywhere in the cache.
struct KeyBatch {
  static constexpr int64_t kCapacity = 256;

  int64_t count;
  int32_t keys[kCapacity];
  const uint8_t* codes[kCapacity];
  int64_t scale_indices[kCapacity];
  OrderedScore grades[kCapacity];
};

struct Scorer {
  void (*prepare)(const IndexerParams& params, int64_t row, PreparedQuery& query);
  /// Fills in the grades. A key's grade does not depend on its place in the batch.
  void (*grade)(const IndexerParams& params, const PreparedQuery& query, KeyBatch& batch);
};

template <cpu::Isa kIsa>
Scorer cpu_scorer(CodeType type);

}  // namespace narrows
