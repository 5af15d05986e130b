#include "ops/indexer/sm80/plan.h"

namespace narrows::indexer::sm80 {

ScorePlan plan_scores(const cuda::DeviceProps& gpu, CodeType type, ScoreMode mode, int64_t heads, int element_bytes) {
  // With fewer columns, loading and widening the keys takes too much of the time. That costs more than one CTA less.
  constexpr int kMinColumns = 128;
  const auto row_columns = static_cast<int>(round_up(heads, kStepHeads));
  const int row_bytes = row_columns * (static_cast<int>(kHeadSize) * element_bytes + 4);
  const auto fits = [&](int rows, int blocks) {
    return rows * row_bytes + kStaticBytes <= gpu.shared_bytes_for(blocks);
  };

  int rows = mode == ScoreMode::kQueryTile ? kMaxTileRows : 1;
  int blocks = max_blocks_per_sm(type, mode);
  while (rows * row_columns > kQueryTileColumns || (!fits(rows, blocks) && rows / 2 * row_columns >= kMinColumns)) {
    rows /= 2;
  }
  if (!fits(rows, blocks)) blocks = 2;
  while (rows > 1 && !fits(rows, blocks)) rows /= 2;
  return {rows, FastDivmod(row_columns), rows * row_bytes, blocks};
}

}  // namespace narrows::indexer::sm80
