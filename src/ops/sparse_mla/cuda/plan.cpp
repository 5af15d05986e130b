#include "ops/sparse_mla/cuda/plan.h"

#include <algorithm>
#include <limits>

namespace narrows::mla {
namespace {

constexpr int kPrefetchingLookahead = 3;
constexpr int64_t kMaxSplits = 64;
constexpr int64_t kMaxPasses = 4;
/// Rows are split only up to this many work items for each SM, which bounds the scratch memory.
constexpr int64_t kMaxWaves = 4;

SharedLayout shared_layout(const SparseMlaParams& params, int block_heads, int shared_bytes) {
  // Quantized tokens are loaded through L1, which is whatever shared memory leaves. They gain more from a large L1 than
  // from a third stage.
  const bool all_16_bit =
      params.kv.encoding == CacheEncoding::kPlain && params.compressed.encoding == CacheEncoding::kPlain;
  const int boxes = params.problem.dims / kBoxDims;
  const int probs_bytes = block_heads * kBoxRowBytes;
  // With 64 heads, the probabilities overwrite the box of RoPE dimensions, which PV does not read.
  const int kept_boxes = block_heads == kMaxBlockHeads ? kValueBoxes : boxes;
  const int first_stage = kControlBytes + boxes * probs_bytes;
  const int stage_bytes = kept_boxes * kBoxBytes + probs_bytes;
  return {first_stage, stage_bytes, std::min((shared_bytes - first_stage) / stage_bytes, all_16_bit ? 3 : 2)};
}

/// A row's KV tiles. Only the GPU knows the lengths, so a cache without indices counts as full, up to `dense_limit`
/// tiles.
int64_t count_tiles(const SparseMlaParams& params, int64_t dense_limit) {
  const auto count = [&](const MlaSource& source, int64_t max_tokens) {
    if (source.indices != nullptr) return ceil_div(max_tokens, kTileTokens);
    const int64_t capacity = source.paged ? source.table_width * source.block_keys : source.block_keys;
    return std::min(ceil_div(std::min(max_tokens, capacity), kTileTokens), dense_limit);
  };
  const MlaProblem& problem = params.problem;
  return std::max<int64_t>(
      count(params.kv, problem.max_kv_tokens) + count(params.compressed, problem.max_compressed_tokens), 1);
}

int64_t expected_tiles(const SparseMlaParams& params) {
  return count_tiles(params, 2 * int64_t{SplitKvPlan::kLongItemTiles});
}

int count_passes(const SparseMlaParams& params, int sm_count, int64_t items_per_pass, int64_t splits_per_pass) {
  const int64_t max_tiles = count_tiles(params, kMaxKeys);
  if (params.problem.batch_invariant || max_tiles == expected_tiles(params)) return 1;
  const int64_t wanted = ceil_div(max_tiles, splits_per_pass * SplitKvPlan::kLongItemTiles);
  return static_cast<int>(std::clamp<int64_t>(kMaxWaves * sm_count / items_per_pass, 1, std::min(wanted, kMaxPasses)));
}

bool uses_crossover(const SparseMlaParams& params, int block_heads) {
  const bool all_quantized =
      params.kv.encoding != CacheEncoding::kPlain &&
      (params.compressed.encoding != CacheEncoding::kPlain || params.problem.max_compressed_tokens == 0);
  return block_heads == kMaxBlockHeads && params.problem.heads > kMaxBlockHeads && all_quantized;
}

/// The cost model, without the overhead that all plans have. The constants are fitted to an H100 and quantized caches.
double estimate_microseconds(const MlaProblem& problem, int sm_count, int64_t tiles, size_t size_index,
                             int64_t splits) {
  constexpr std::array kTile{1.4, 1.55, 1.95, 2.55};
  constexpr double kItemPerHead = 0.02;
  constexpr double kCombine = 0.5;
  constexpr double kCombinePerSplit = 0.03;
  constexpr double kCombinePerQuery = 0.0007;
  // Under PDL, the next kernel starts early only on idle SMs.
  constexpr double kPerBusySm = 0.01;
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const int size = kBlockHeadSizes[size_index];
  const int64_t items = problem.rows * ceil_div(problem.heads, size) * splits;
  const double item =
      real(ceil_div(tiles, splits)) * kTile[size_index] * problem.dims / kMlaValueDims + kItemPerHead * size;
  const double combine =
      kCombine + real(splits) * (kCombinePerSplit + kCombinePerQuery * real(problem.rows * problem.heads));
  return real(ceil_div(items, sm_count)) * item + (splits > 1 ? combine : 0) +
         kPerBusySm * real(std::min<int64_t>(items, sm_count));
}

}  // namespace

SplitKvPlan make_plan(const SparseMlaParams& params, const cuda::DeviceProps& gpu, int block_heads,
                      int splits_per_pass) {
  const MlaProblem& problem = params.problem;
  const auto head_blocks = static_cast<int>(ceil_div(problem.heads, block_heads));
  const auto items_per_pass = static_cast<int>(problem.rows * head_blocks * splits_per_pass);
  const int passes = count_passes(params, gpu.sm_count, items_per_pass, splits_per_pass);
  const bool crossover = uses_crossover(params, block_heads);
  const int cluster = crossover ? 2 : 1;
  const int blocks = std::min(passes * items_per_pass, gpu.sm_count / cluster * cluster);
  // With 64 heads there are only three producer warps. On long work items of the largest token format they keep too few
  // bytes in flight, so the scheduler warp prefetches to L2 for them.
  const bool prefetch = !crossover && block_heads == kMaxBlockHeads && params.kv.encoding == CacheEncoding::kV32Fp8 &&
                        expected_tiles(params) >= int64_t{SplitKvPlan::kLongItemTiles} * splits_per_pass;
  return {.block_heads = block_heads,
          .crossover = crossover,
          .head_blocks = FastDivmod(head_blocks),
          .splits_per_pass = FastDivmod(splits_per_pass),
          .items_per_pass = items_per_pass,
          .passes = passes,
          .blocks = blocks,
          .pass_shift = blocks / passes / cluster * cluster,
          .shared = shared_layout(params, block_heads, gpu.shared_bytes),
          .lookahead = prefetch ? kPrefetchingLookahead : kDescriptors,
          .prefetch_kv = prefetch};
}

SplitKvPlan choose_plan(const SparseMlaParams& params, const cuda::DeviceProps& gpu) {
  const MlaProblem& problem = params.problem;
  const auto* const fitting = std::ranges::lower_bound(kBlockHeadSizes, std::min(problem.heads, kMaxBlockHeads));
  int best_size = *fitting;
  int64_t best_splits = 1;
  if (problem.batch_invariant) return make_plan(params, gpu, best_size, 1);

  const int64_t tiles = expected_tiles(params);
  double best_time = std::numeric_limits<double>::infinity();
  for (size_t index = 0; index < kBlockHeadSizes.size() && kBlockHeadSizes[index] <= *fitting; ++index) {
    const int64_t unsplit_items = problem.rows * ceil_div(problem.heads, kBlockHeadSizes[index]);
    // Try no split, and then the splits that make half a wave, one wave, two waves, and so on.
    for (int64_t half_waves = 0; half_waves <= 2 * kMaxWaves; half_waves += half_waves < 2 ? 1 : 2) {
      const int64_t limit = std::clamp<int64_t>(half_waves * gpu.sm_count / 2 / unsplit_items, 1, kMaxSplits);
      const int64_t splits = ceil_div(tiles, ceil_div(tiles, limit));
      if (const double time = estimate_microseconds(problem, gpu.sm_count, tiles, index, splits); time < best_time) {
        best_time = time;
        best_size = kBlockHeadSizes[index];
        best_splits = splits;
      }
    }
  }
  return make_plan(params, gpu, best_size, static_cast<int>(best_splits));
}

int64_t max_partials_bytes(int heads, const cuda::DeviceProps& gpu) {
  return kMaxWaves * gpu.sm_count * std::min(heads, kMaxBlockHeads) * (kMlaValueDims + 1) * int64_t{sizeof(float)};
}

}  // namespace narrows::mla
