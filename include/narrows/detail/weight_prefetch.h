// The weights that a GEMM reads first, for an earlier kernel to prefetch into L2. It is no public API.
#pragma once

#include <cstdint>

namespace narrows::detail {

/// The first `lines` cache lines of each split-K partition of each row. Four-bit weights interleave the rows of a tile,
/// which then counts as one row.
struct WeightPrefetch {
  static constexpr int kLineBytes = 128;

  /// The CTAs that the kernel adds to its grid for this. 0 prefetches nothing.
  int ctas = 0;
  const uint8_t* data = nullptr;
  int64_t row_stride = 0;
  int rows = 0;
  int k_blocks = 0;
  int k_block_bytes = 0;
  int partitions = 1;
  int lines = 0;
};

}  // namespace narrows::detail
