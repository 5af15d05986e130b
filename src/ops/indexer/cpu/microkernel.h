// The indexer's CPU microkernels, which score keys. They are compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "ops/indexer/params.h"

namespace narrows {

/// One row's heads, laid out for the vectors of one instruction set. Heads that do not exist are zero.
struct alignas(64) PreparedQuery {
  uint32_t words[kMaxHeads * kHeadSize];
  /// The initial accumulator of each scale group and head. See DotProduct::kBytes.
  uint32_t initial_acc[kMxGroups][kMaxHeads];
  float mx_scales[kMxGroups][kMaxHeads];
  /// The head weights, times every scale that can be factored out of the ReLU.
  float weights[kMaxHeads];
};

/// Keys of one row, from anywhere in the cache.
struct KeyBatch {
  static constexpr int64_t kCapacity = 256;

  int64_t count;
  int32_t keys[kCapacity];
  const uint8_t* codes[kCapacity];
  int64_t scale_indices[kCapacity];
  OrderedScore scores[kCapacity];
};

struct IndexerMicrokernels {
  void (*prepare)(const IndexerParams& params, int64_t row, PreparedQuery& query);
  /// Fills in `batch.scores`. A key's score does not depend on where in the batch it is.
  void (*score)(const IndexerParams& params, const PreparedQuery& query, KeyBatch& batch);
};

template <cpu::Isa kIsa>
IndexerMicrokernels indexer_microkernels(CodeType type);

}  // namespace narrows
