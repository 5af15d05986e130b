#include "ops/sparse_mla/sm90/division.h"

#include <algorithm>
#include <limits>

namespace narrows::mla_sm90 {
namespace {

constexpr int kPrefetchingLookahead = 3;
constexpr int64_t kMaxSplits = 64;
constexpr int64_t kMaxLaps = 4;
/// Rows are split only while that leaves no more jobs than this for each SM, which bounds the scratch memory.
constexpr int64_t kMaxRounds = 4;

SharedLayout lay_out(const SparseMlaParams& params, int group_size, int shared_bytes) {
  // Quantized records pass through L1, which is what shared memory leaves over, and need that more than a third stage.
  const bool all_plain =
      params.kv.encoding == CacheEncoding::kPlain && params.compressed.encoding == CacheEncoding::kPlain;
  const int boxes = params.work.dims / kBoxDims;
  const int weight_bytes = group_size * kBoxRowBytes;
  // The wide kernel's weights replace the box that is no part of the value.
  const int kept_boxes = group_size == kWideHeads ? kValueBoxes : boxes;
  const int first_stage = kControlBytes + boxes * weight_bytes;
  const int stage_bytes = kept_boxes * kBoxBytes + weight_bytes;
  return {first_stage, stage_bytes, std::min((shared_bytes - first_stage) / stage_bytes, all_plain ? 3 : 2)};
}

/// Lengths are known only to the GPU, so a source without indices counts as full, but for at most `dense_limit` tiles.
int64_t count_tiles(const SparseMlaParams& params, int64_t dense_limit) {
  const auto count = [&](const MlaSource& source, int64_t most_terms) {
    if (source.indices != nullptr) return ceil_div(most_terms, kTileTerms);
    const int64_t room = source.paged ? source.table_width * source.block_keys : source.block_keys;
    return std::min(ceil_div(std::min(most_terms, room), kTileTerms), dense_limit);
  };
  const MlaWork& work = params.work;
  return std::max<int64_t>(count(params.kv, work.most_kv_terms) + count(params.compressed, work.most_compressed_terms),
                           1);
}

int64_t expected_tiles(const SparseMlaParams& params) { return count_tiles(params, 2 * int64_t{Division::kLongJob}); }

int count_laps(const SparseMlaParams& params, int sm_count, int64_t lap_jobs, int64_t lap_splits) {
  const int64_t most_tiles = count_tiles(params, kMaxKeys);
  if (params.work.batch_invariant || most_tiles == expected_tiles(params)) return 1;
  const int64_t wanted = ceil_div(most_tiles, lap_splits * Division::kLongJob);
  return static_cast<int>(std::clamp<int64_t>(kMaxRounds * sm_count / lap_jobs, 1, std::min(wanted, kMaxLaps)));
}

bool works_in_pairs(const SparseMlaParams& params, int group_size) {
  const bool all_quantized =
      params.kv.encoding != CacheEncoding::kPlain &&
      (params.compressed.encoding != CacheEncoding::kPlain || params.work.most_compressed_terms == 0);
  return group_size == kWideHeads && params.work.heads > kWideHeads && all_quantized;
}

/// Less what every choice takes. The constants are fitted to an H100 and quantized caches.
double microseconds(const MlaWork& work, int sm_count, int64_t tiles, size_t size_index, int64_t splits) {
  constexpr std::array kTile{1.4, 1.55, 1.95, 2.55};
  constexpr double kJobPerHead = 0.02;
  constexpr double kMerge = 0.5;
  constexpr double kMergePerSplit = 0.03;
  constexpr double kMergePerLine = 0.0007;
  // The blocks of the next call start early only on idle SMs.
  constexpr double kPerBusySm = 0.01;
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const int size = kGroupSizes[size_index];
  const int64_t jobs = work.rows * ceil_div(work.heads, size) * splits;
  const double job = real(ceil_div(tiles, splits)) * kTile[size_index] * work.dims / kMlaValueDims + kJobPerHead * size;
  const double merge = kMerge + real(splits) * (kMergePerSplit + kMergePerLine * real(work.rows * work.heads));
  return real(ceil_div(jobs, sm_count)) * job + (splits > 1 ? merge : 0) +
         kPerBusySm * real(std::min<int64_t>(jobs, sm_count));
}

}  // namespace

Division divide(const SparseMlaParams& params, const cuda::DeviceProps& gpu, int group_size, int lap_splits) {
  const MlaWork& work = params.work;
  const auto groups = static_cast<int>(ceil_div(work.heads, group_size));
  const auto lap_jobs = static_cast<int>(work.rows * groups * lap_splits);
  const int laps = count_laps(params, gpu.sm_count, lap_jobs, lap_splits);
  const bool paired = works_in_pairs(params, group_size);
  const int cluster = paired ? 2 : 1;
  const int blocks = std::min(laps * lap_jobs, gpu.sm_count / cluster * cluster);
  // The wide kernel's three loaders keep too little in flight for long jobs on the largest records.
  const bool prefetch = !paired && group_size == kWideHeads && params.kv.encoding == CacheEncoding::kV32Fp8 &&
                        expected_tiles(params) >= int64_t{Division::kLongJob} * lap_splits;
  return {.group_size = group_size,
          .paired = paired,
          .groups = FastDivmod(groups),
          .lap_splits = FastDivmod(lap_splits),
          .lap_jobs = lap_jobs,
          .laps = laps,
          .blocks = blocks,
          .lap_shift = blocks / laps / cluster * cluster,
          .shared = lay_out(params, group_size, gpu.shared_bytes),
          .lookahead = prefetch ? kPrefetchingLookahead : kNotes,
          .prefetch_records = prefetch};
}

Division choose_division(const SparseMlaParams& params, const cuda::DeviceProps& gpu) {
  const MlaWork& work = params.work;
  const auto* const fitting = std::ranges::lower_bound(kGroupSizes, std::min(work.heads, kWideHeads));
  int best_size = *fitting;
  int64_t best_splits = 1;
  if (work.batch_invariant) return divide(params, gpu, best_size, 1);

  const int64_t tiles = expected_tiles(params);
  double least = std::numeric_limits<double>::infinity();
  for (size_t index = 0; index < kGroupSizes.size() && kGroupSizes[index] <= *fitting; ++index) {
    const int64_t unsplit_jobs = work.rows * ceil_div(work.heads, kGroupSizes[index]);
    // No splits, and then as many as fill half of the SMs, all of them, and so on.
    for (int64_t halves = 0; halves <= 2 * kMaxRounds; halves += halves < 2 ? 1 : 2) {
      const int64_t most = std::clamp<int64_t>(halves * gpu.sm_count / 2 / unsplit_jobs, 1, kMaxSplits);
      const int64_t splits = ceil_div(tiles, ceil_div(tiles, most));
      if (const double time = microseconds(work, gpu.sm_count, tiles, index, splits); time < least) {
        least = time;
        best_size = kGroupSizes[index];
        best_splits = splits;
      }
    }
  }
  return divide(params, gpu, best_size, static_cast<int>(best_splits));
}

}  // namespace narrows::mla_sm90
