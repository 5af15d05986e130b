#include "kernels/gemm/prefetch.h"

#include <algorithm>

#include "kernels/gemm/cuda/tile_scheduler.h"

namespace narrows {

WeightPrefetch prefetch_first_k_blocks(const GemmParams& params, int64_t rows, int partitions, int64_t bytes,
                                       int ctas) {
  const PackedMatrix& b = params.b;
  const int64_t interleaved = b.interleaved_rows();
  WeightPrefetch prefetch = {.ctas = ctas,
                             .data = b.codes,
                             .row_stride = interleaved * b.row_bytes,
                             .rows = static_cast<int>(ceil_div(rows, interleaved)),
                             .k_blocks = static_cast<int>(ceil_div(params.k, gemm::kBlockK)),
                             .k_block_bytes = static_cast<int>(interleaved * gemm::kBlockK / codes_per_byte(b.type)),
                             .partitions = partitions};
  // The weights of one K block of every partition.
  const int64_t step = int64_t{prefetch.rows} * partitions * prefetch.k_block_bytes;
  const int depth = static_cast<int>(std::min<int64_t>((bytes + step / 2) / step, prefetch.k_blocks / partitions));
  if (depth == 0) return {};
  prefetch.lines = depth * prefetch.k_block_bytes / WeightPrefetch::kLineBytes;
  return prefetch;
}

}  // namespace narrows
