#include "ops/sparse_mla/sm90/division.h"

#include <algorithm>
#include <limits>

namespace narrows::mla_sm90 {
namespace {

constexpr int kMostStages = 3;
constexpr int64_t kMostSplits = 64;
/// Rows are split only while that leaves no more jobs than this for each SM.
constexpr int64_t kMostRounds = 4;

SharedLayout lay_out(int dims, int group_size, int shared_bytes) {
  const int boxes = dims / kBoxDims;
  const int weight_bytes = group_size * kBoxRowBytes;
  // The wide kernel's weights replace the box that is no part of the value.
  const int kept_boxes = group_size == kWideHeads ? kValueBoxes : boxes;
  const int first_stage = kControlBytes + boxes * weight_bytes;
  const int stage_bytes = kept_boxes * kBoxBytes + weight_bytes;
  return {first_stage, stage_bytes, std::min((shared_bytes - first_stage) / stage_bytes, kMostStages)};
}

int64_t most_tiles(const MlaSource& source, int64_t most_terms) {
  const int64_t room = source.paged ? source.table_width * source.block_keys : source.block_keys;
  return ceil_div(source.indices == nullptr ? std::min(most_terms, room) : most_terms, kTileTerms);
}

/// Of any row. Lengths are known only to the GPU.
int64_t most_tiles(const SparseMlaParams& params) {
  const MlaWork& work = params.work;
  return std::max<int64_t>(
      most_tiles(params.kv, work.most_kv_terms) + most_tiles(params.compressed, work.most_compressed_terms), 1);
}

/// Less what every choice takes. The constants are fitted to an H100 and quantized caches.
double microseconds(const SparseMlaParams& params, int sm_count, size_t size_index, int64_t splits) {
  constexpr std::array kTile{1.4, 1.55, 1.95, 2.55};
  constexpr double kJobPerHead = 0.02;
  constexpr double kMerge = 0.5;
  constexpr double kMergePerLine = 0.0007;
  // The blocks of the next call start early only on idle SMs.
  constexpr double kLateStart = 1.5;
  const MlaWork& work = params.work;
  const int size = kGroupSizes[size_index];
  const int64_t jobs = work.rows * ceil_div(work.heads, size) * splits;
  const double tile = kTile[size_index] * work.dims / kMlaValueDims;
  const double job = static_cast<double>(ceil_div(most_tiles(params), splits)) * tile + kJobPerHead * size;
  const double merge = splits == 1 ? 0 : kMerge + kMergePerLine * static_cast<double>(work.rows * work.heads * splits);
  return static_cast<double>(ceil_div(jobs, sm_count)) * job + merge + (2 * jobs > sm_count ? kLateStart : 0);
}

}  // namespace

Division divide(const SparseMlaParams& params, const cuda::DeviceFacts& gpu, int group_size, int splits) {
  const MlaWork& work = params.work;
  const auto groups = static_cast<int>(ceil_div(work.heads, group_size));
  const auto jobs = static_cast<int>(work.rows * groups * splits);
  // The wide kernel's three loaders keep too little in flight for long jobs on the largest records.
  constexpr int64_t kLongJob = 16;
  const bool prefetch = group_size == kWideHeads && params.kv.encoding == CacheEncoding::kV32Fp8 &&
                        most_tiles(params) >= kLongJob * splits;
  return {.group_size = group_size,
          .groups = Divisor(groups),
          .splits = Divisor(splits),
          .jobs = jobs,
          .blocks = std::min(jobs, gpu.sm_count),
          .shared = lay_out(work.dims, group_size, gpu.shared_bytes),
          .lookahead = prefetch ? 3 : kNotes,
          .prefetch_records = prefetch};
}

Division choose_division(const SparseMlaParams& params, const cuda::DeviceFacts& gpu) {
  const MlaWork& work = params.work;
  const auto* const fitting = std::ranges::lower_bound(kGroupSizes, std::min(work.heads, kWideHeads));
  int best_size = *fitting;
  int64_t best_splits = 1;
  if (work.batch_invariant) return divide(params, gpu, best_size, 1);

  const int64_t tiles = most_tiles(params);
  double least = std::numeric_limits<double>::infinity();
  for (size_t index = 0; index < kGroupSizes.size() && kGroupSizes[index] <= *fitting; ++index) {
    const int64_t unsplit_jobs = work.rows * ceil_div(work.heads, kGroupSizes[index]);
    // No splits, and then as many as fill half of the SMs, all of them, and so on.
    for (int64_t halves = 0; halves <= 2 * kMostRounds; halves += halves < 2 ? 1 : 2) {
      const int64_t most = std::clamp<int64_t>(halves * gpu.sm_count / 2 / unsplit_jobs, 1, kMostSplits);
      const int64_t splits = ceil_div(tiles, ceil_div(tiles, most));
      if (const double time = microseconds(params, gpu.sm_count, index, splits); time < least) {
        least = time;
        best_size = kGroupSizes[index];
        best_splits = splits;
      }
    }
  }
  return divide(params, gpu, best_size, static_cast<int>(best_splits));
}

}  // namespace narrows::mla_sm90
