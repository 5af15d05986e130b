// How the mma.sync scoring kernel uses an SM. Plain C++, so it needs no GPU to test.
#pragma once

#include "cuda/device_props.h"
#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer::sm80 {

/// The heads of one step of the main loop.
inline constexpr int kStepHeads = 32;
/// At least the kernel's static shared memory.
inline constexpr int kStaticBytes = 512;

/// The CTAs that the kernel's registers let an SM hold.
constexpr int max_blocks_per_sm(CodeType type, ScoreMode mode) {
  return type == CodeType::kHiFloat8 || type == CodeType::kMxFp8 || mode == ScoreMode::kUnalignedRow ? 2 : 3;
}

struct ScorePlan {
  int tile_rows = 1;       // A power of two.
  FastDivmod row_columns;  // The heads, rounded up to whole steps.
  int shared_bytes = 0;    // The tile's query heads, and then their weights.
  int blocks_per_sm = 1;
};

/// `element_bytes` is the size of the MMA's operands.
ScorePlan plan_scores(const cuda::DeviceProps& gpu, CodeType type, ScoreMode mode, int64_t heads, int element_bytes);

}  // namespace narrows::indexer::sm80
