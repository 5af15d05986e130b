// The kernels that sort each row, a block a row.
#include "cuda/launch.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/scan.cuh"
#include "cuda/sort.cuh"
#include "ops/indexer/kernels.h"
#include "ops/indexer/sm90/launch.h"

namespace narrows::sm90 {
namespace {

constexpr int kMostThreads = kMostTopK / cuda::kSortedPerThread;
/// -1, which sorts last when it is read as unsigned.
constexpr uint32_t kDropped = UINT32_MAX;

template <class Word>
cuda::LaunchShape sorting_shape(int64_t rows, int64_t width) {
  const int threads = cuda::sorting_threads(width);
  return {rows, threads, threads * static_cast<int>(sizeof(cuda::SortedRun<Word>))};
}

template <class Word>
__device__ __forceinline__ Word* sorting_room() {
  extern __shared__ uint4 room[];
  return reinterpret_cast<Word*>(room);
}

/// Otherwise their loads would follow those of the row's length.
__device__ __forceinline__ void prefetch_entries(const int32_t* entries, int64_t count) {
  const int first = threadIdx.x * cuda::kSortedPerThread;
  if (first < count) cuda::prefetch_to_l2(entries + first);
}

/// Sorts the entries that `keeps` accepts, which are not negative, and drops the others.
template <class Keeps>
__device__ __forceinline__ const uint32_t* sort_kept(const int32_t* entries, int64_t count, Keeps keeps) {
  auto* sorted = sorting_room<uint32_t>();
  cuda::load_sorted(sorted, static_cast<int>(count), [&](int i) { return keeps(entries[i]) ? entries[i] : kDropped; });
  return sorted;
}

__global__ void __launch_bounds__(kMostThreads) prepare_kernel(const PrepareParams params) {
  const int64_t row = blockIdx.x;
  prefetch_entries(params.indices + row * params.width, params.width);
  if (threadIdx.x == 0) cuda::prefetch_to_l2(params.position_words(row));
  cuda::enter_kernel();
  const int64_t tokens = params.tokens(row);
  const uint32_t* sorted = sort_kept(params.indices + row * params.width, params.width,
                                     [&](int32_t key) { return params.is_visible(key, tokens); });
  for (int i = threadIdx.x; i < params.width; i += blockDim.x) params.out[row * params.width + i] = sorted[i];
}

__global__ void __launch_bounds__(kMostThreads)
    candidates_kernel(const __grid_constant__ IndexerParams params, int32_t* const runs, RowView* const plan) {
  __shared__ cuda::BlockScan::Storage storage;
  const int64_t row = blockIdx.x;
  prefetch_entries(params.given_candidates + row * params.given_count, params.given_count);
  cuda::enter_kernel();
  const RowView view = params.view(row);
  const int shift = __ffs(static_cast<int>(params.candidate_size)) - 1;
  const int newest = (view.visible - 1) >> shift;
  const uint32_t* sorted = sort_kept(params.given_candidates + row * params.given_count, params.given_count,
                                     [newest](int32_t run) { return run >= 0 && run <= newest; });

  const int first = threadIdx.x * cuda::kSortedPerThread;
  uint32_t fresh = 0;  // A bit for each of this thread's entries that is valid and no repeat.
  bool has_newest = false;
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    const uint32_t entry = sorted[first + i];
    if (entry == kDropped || (first + i > 0 && entry == sorted[first + i - 1])) continue;
    fresh |= 1U << i;
    has_newest |= entry == static_cast<uint32_t>(newest);
  }
  const auto [before, total] = cuda::BlockScan(storage)(__popc(fresh) | uint32_t{has_newest} << 16);
  int32_t* to = runs + row * params.given_count + (before & 0xFFFFU);
  for (; fresh != 0; fresh &= fresh - 1) *to++ = sorted[first + __ffs(fresh) - 1];
  const int unseen = total >> 16 == 0 ? 0 : -view.visible & ((1 << shift) - 1);
  if (threadIdx.x == 0) plan[row] = {view.sequence, static_cast<int32_t>((total & 0xFFFFU) << shift) - unseen};
}

/// All of a row has the same offset, so its indices still break ties.
__global__ void __launch_bounds__(kMostThreads)
    rank_kernel(int32_t* const all_indices, float* const all_scores, const int topk) {
  cuda::enter_kernel();
  int32_t* indices = all_indices + int64_t{blockIdx.x} * topk;
  float* scores = all_scores + int64_t{blockIdx.x} * topk;
  auto* sorted = sorting_room<Rank>();
  cuda::load_sorted(sorted, topk,
                    [&](int i) { return ~(indices[i] == -1 ? kNoRank : rank_of(grade_of(scores[i]), indices[i])); });
  for (int i = threadIdx.x; i < topk; i += blockDim.x) {
    indices[i] = ranked_index(~sorted[i]);
    scores[i] = ranked_score(~sorted[i]);
  }
}

}  // namespace

void sort_candidates(const DeviceCall& call, const IndexerParams& params, int32_t* runs, RowView* plan) {
  cuda::launch(candidates_kernel, sorting_shape<uint32_t>(params.rows, params.given_count), call.stream(), params, runs,
               plan);
}

void sort_by_rank(const DeviceCall& call, const IndexerParams& params) {
  cuda::launch(rank_kernel, sorting_shape<Rank>(params.rows, params.topk), call.stream(), params.indices, params.scores,
               static_cast<int>(params.topk));
}

}  // namespace narrows::sm90

void narrows::sm90_prepare_indices(const DeviceCall& call, const PrepareParams& params) {
  cuda::launch(sm90::prepare_kernel, sm90::sorting_shape<uint32_t>(params.rows, params.width), call.stream(), params);
}
