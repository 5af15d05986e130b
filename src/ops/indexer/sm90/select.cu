// The selecting kernel: a block for each row's keys, and in a source one more for its candidates.
//
// The k best places of an array lie in the k octets whose best grades are the best. So the search starts on a coarse
// level of such maxima, and reads 8k places of each finer one. An array's last octet may hold keys that the row cannot
// see. It has no place on the coarser level and is always searched.
#include "cuda/launch.cuh"
#include "ops/indexer/sm90/best.cuh"
#include "ops/indexer/sm90/launch.h"

namespace narrows::sm90 {
namespace {

/// Enough for the usual searches, and few enough for blocks to share an SM.
constexpr int kMostCached = 2304;

/// A coarse level may keep some more than it must, which usually spares a histogram.
NARROWS_INLINE int most_kept(int wanted) { return wanted + wanted / 16 + kOctet; }
NARROWS_INLINE int list_length(const IndexerParams& params) {
  return most_kept(static_cast<int>(larger(params.topk, params.num_candidates))) + 1;
}

/// Writes the best grade of each `factor` places, for the first `length` such runs.
__device__ __forceinline__ GradeArray coarsen(const GradeArray& fine, int factor, int length, uint32_t* to) {
#pragma unroll 4
  for (int place = threadIdx.x; place < length; place += blockDim.x) {
    Grade best = 0;
    if (factor == kOctet) {
      const Octet octet = fine.graded(fine.load(place), false);
#pragma unroll
      for (const Grade grade : octet.grades) best = larger(best, grade);
    } else {
      for (int i = 0; i < factor; ++i) best = larger(best, fine.at(place * factor + i));
    }
    to[place] = best;
  }
  __syncthreads();
  return {to, length, false};
}

/// An array and its coarser levels.
struct Levels {
  GradeArray finest;
  const uint32_t* coarser[2];
  int top;

  [[nodiscard]] __device__ __forceinline__ GradeArray operator[](int level) const {
    if (level == 0) return finest;
    const GradeArray middle{coarser[0], finest.last_octet(), false};
    return level == 1 ? middle : GradeArray{coarser[1], middle.last_octet(), false};
  }

  /// Making a level takes one pass over the array, where selecting from it without the cache takes three.
  __device__ __forceinline__ void add_if_it_pays(int wanted, uint32_t* room) {
    const GradeArray coarsest = (*this)[top];
    if (coarsest.length <= kOctet * larger(2 * wanted, kMostCached)) return;
    coarsen(coarsest, kOctet, coarsest.last_octet(), room);
    (top++ == 0 ? coarser[0] : coarser[1]) = room;
  }
};

/// Lists the best places of the finest level in `lists`, which has room for two lists, and returns their number.
__device__ __forceinline__ int search(Selector& selector, const Levels& levels, int wanted, int* lists, int length) {
  Searched searched{levels[levels.top], nullptr, levels[levels.top].last_octet() + 1};
  for (int level = levels.top;; --level) {
    int* kept = lists + level % 2 * length;
    const int count = selector.keep_best(searched, wanted, level == 0 ? wanted : most_kept(wanted), kept);
    if (threadIdx.x == 0) kept[count] = searched.array.length;
    __syncthreads();
    if (level == 0) return count;
    searched = {levels[level - 1], kept, count + 1};
  }
}

/// The ratings of all candidates but the newest, which alone may be incomplete.
__device__ __forceinline__ GradeArray rate_candidates(const IndexerChunk& chunk, uint32_t* scratch, int visible) {
  const int size = 1 << chunk.run_shift;
  const int count = (visible - 1) >> chunk.run_shift;
  const GradeArray fine = size < kOctet ? GradeArray{scratch, visible, true}
                                        : GradeArray{scratch + chunk.layout.scratch.maxima, visible, false};
  const int factor = size < kOctet ? size : size / kOctet;
  if (factor == 1) return {fine.words, count, fine.holds_scores};
  return coarsen(fine, factor, count, scratch + chunk.layout.scratch.ratings);
}

__device__ __forceinline__ void write_keys(const IndexerChunk& chunk, int row, const int* kept, int count) {
  const IndexerParams& params = chunk.params;
  const uint32_t* scores = chunk.scratch_of(row);
  const int32_t* runs = chunk.runs_of(row);
  for (int slot = threadIdx.x; slot < params.topk; slot += blockDim.x) {
    Rank rank = kNoRank;
    if (slot < count) {
      const int key = kept[slot];
      rank = rank_of(params.scores == nullptr ? 0 : grade_of(bits_float(scores[key])),
                     runs == nullptr ? key : chunk.key_in_run(runs[key >> chunk.run_shift], key));
    }
    params.write_key(chunk.first_row + row, slot, rank);
  }
}

__global__ void __launch_bounds__(Selector::kMostThreads)
    select_kernel(const __grid_constant__ IndexerChunk chunk, const int cached) {
  extern __shared__ uint4 cache[];
  __shared__ Selector::Shared shared;
  Selector selector(shared, cache, cached);
  int* const lists = reinterpret_cast<int*>(cache + 2 * cached);
  const IndexerParams& params = chunk.params;
  const bool for_candidates = blockIdx.x >= chunk.rows;
  const int row = blockIdx.x - (for_candidates ? chunk.rows : 0);
  uint32_t* const scratch = chunk.scratch_of(row);
  const int wanted = static_cast<int>(for_candidates ? params.num_candidates - 1 : params.topk);
  const int visible = params.view(chunk.first_row + row).visible;
  cuda::enter_kernel();

  Levels levels{{scratch, visible, true}, {scratch + chunk.layout.scratch.maxima}, 0};
  if (for_candidates) {
    levels.finest = rate_candidates(chunk, scratch, visible);
  } else if (levels[1].length > most_kept(wanted)) {
    levels.top = 1;
  }
  int count = 0;
  if (visible > 0 && wanted > 0) {
    levels.add_if_it_pays(
        wanted, scratch + (for_candidates ? chunk.layout.scratch.coarse_ratings : chunk.layout.scratch.coarse_maxima));
    count = search(selector, levels, wanted, lists, list_length(params));
  }

  if (!for_candidates) return write_keys(chunk, row, lists, count);
  const int newest = (visible - 1) >> chunk.run_shift;
  for (int slot = threadIdx.x; slot <= wanted; slot += blockDim.x) {
    params.candidates[(chunk.first_row + row) * params.num_candidates + slot] = slot < count    ? lists[slot]
                                                                                : slot == count ? newest
                                                                                                : -1;
  }
}

}  // namespace

void select_from_chunk(const DeviceCall& call, const IndexerChunk& chunk) {
  const int blocks = chunk.rows * (chunk.params.num_candidates > 0 ? 2 : 1);
  // The largest blocks have an SM to themselves. Where many must share one, smaller blocks idle less at their barriers.
  const int per_sm = static_cast<int>(ceil_div(blocks, call.gpu().sm_count));
  const int threads = Selector::kMostThreads / (per_sm > 2 ? 4 : per_sm);
  const int length = list_length(chunk.params);
  const int64_t of_maxima = chunk.layout.scratch.maxima / (kOctet * kOctet);
  const int cached = static_cast<int>(clamped<int64_t>(of_maxima, length, kMostCached));
  const int shared_bytes = cached * static_cast<int>(sizeof(Octet)) + 2 * length * static_cast<int>(sizeof(int));
  cuda::launch(select_kernel, {blocks, threads, shared_bytes}, call.stream(), chunk, cached);
}

}  // namespace narrows::sm90
