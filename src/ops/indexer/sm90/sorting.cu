// The kernels that sort each row, a block a row.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "cuda/sort.cuh"
#include "ops/indexer/kernels.h"
#include "ops/indexer/sm90/launch.h"

namespace narrows::sm90 {
namespace {

constexpr int kMaxThreads = kMaxTopK / cuda::kSortedPerThread;
/// -1, which sorts last when it is read as unsigned.
constexpr uint32_t kDropped = UINT32_MAX;

template <class Word>
cuda::LaunchConfig sorting_shape(int64_t rows, int64_t width) {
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
__device__ __forceinline__ uint32_t* sort_kept(const int32_t* entries, int64_t count, Keeps keeps) {
  auto* sorted = sorting_room<uint32_t>();
  cuda::load_sorted(sorted, static_cast<int>(count), [&](int i) { return keeps(entries[i]) ? entries[i] : kDropped; });
  return sorted;
}

__global__ void __launch_bounds__(kMaxThreads) prepare_kernel(const PrepareParams params) {
  const int64_t row = blockIdx.x;
  prefetch_entries(params.indices + row * params.width, params.width);
  if (threadIdx.x == 0) cuda::prefetch_to_l2(params.position_words(row));
  cuda::pdl_launch_dependents_and_wait();
  const int64_t tokens = params.tokens(row);
  const uint32_t* sorted = sort_kept(params.indices + row * params.width, params.width,
                                     [&](int32_t key) { return params.is_visible(key, tokens); });
  for (int i = threadIdx.x; i < params.width; i += blockDim.x) params.out[row * params.width + i] = sorted[i];
}

/// Closes the gaps that sorted entries leave when their repeats are dropped.
__device__ __forceinline__ void drop_repeats(uint32_t* sorted) {
  __shared__ cuda::BlockScan::Storage storage;
  const int first = threadIdx.x * cuda::kSortedPerThread;
  uint32_t own[cuda::kSortedPerThread];
  uint32_t count = 0;
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    own[i] = first + i > 0 && sorted[first + i] == sorted[first + i - 1] ? kDropped : sorted[first + i];
    count += own[i] == kDropped ? 0 : 1;
  }
  auto [slot, total] = cuda::BlockScan(storage)(count);
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    if (own[i] != kDropped) sorted[slot++] = own[i];
    if (first + i >= total) sorted[first + i] = kDropped;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kMaxThreads)
    candidates_kernel(const __grid_constant__ IndexerParams params, int32_t* const runs, RowView* const plan) {
  const int64_t row = blockIdx.x;
  const int count = static_cast<int>(params.given_count);
  const int32_t* given = params.given_candidates + row * count;
  int32_t* const to = runs + row * count;
  prefetch_entries(given, count);
  if (threadIdx.x == 0) cuda::prefetch_to_l2(params.plan + row);
  cuda::pdl_launch_dependents_and_wait();
  const RowView view = params.view(row);
  const int shift = __ffs(static_cast<int>(params.candidate_size)) - 1;
  const int newest = (view.visible - 1) >> shift;
  uint32_t* sorted = sort_kept(given, count, [newest](int32_t run) { return run >= 0 && run <= newest; });

  bool repeats = false;
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    const int place = i * blockDim.x + threadIdx.x;
    repeats |= place > 0 && sorted[place] == sorted[place - 1] && sorted[place] != kDropped;
  }
  if (__syncthreads_or(repeats)) drop_repeats(sorted);

  int kept = 0;  // Above 0 in the thread that has the last entry.
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    const int place = i * blockDim.x + threadIdx.x;
    const uint32_t entry = sorted[place];
    const uint32_t next = place + 1 < count ? sorted[place + 1] : kDropped;
    if (place < count) to[place] = static_cast<int32_t>(entry);
    if (entry != kDropped && next == kDropped) kept = place + 1;
  }
  if (kept > 0) {
    const int unseen = sorted[kept - 1] == static_cast<uint32_t>(newest) ? -view.visible & ((1 << shift) - 1) : 0;
    plan[row] = {view.sequence, (kept << shift) - unseen};
  } else if (threadIdx.x == 0 && sorted[0] == kDropped) {
    plan[row] = {view.sequence, 0};
  }
}

/// All of a row has the same offset, so its indices still break ties.
__global__ void __launch_bounds__(kMaxThreads)
    rank_kernel(int32_t* const all_indices, float* const all_scores, const int topk) {
  cuda::pdl_launch_dependents_and_wait();
  int32_t* indices = all_indices + int64_t{blockIdx.x} * topk;
  float* scores = all_scores + int64_t{blockIdx.x} * topk;
  auto* sorted = sorting_room<SortKey>();
  cuda::load_sorted(sorted, topk, [&](int i) {
    return ~(indices[i] == -1 ? kEmptySortKey : sort_key(ordered_score(scores[i]), indices[i]));
  });
  for (int i = threadIdx.x; i < topk; i += blockDim.x) {
    indices[i] = index_of_sort_key(~sorted[i]);
    scores[i] = score_of_sort_key(~sorted[i]);
  }
}

}  // namespace

void sort_candidates(const DeviceCall& call, const IndexerParams& params, int32_t* runs, RowView* plan) {
  cuda::launch(candidates_kernel, sorting_shape<uint32_t>(params.rows, params.given_count), call.stream(), params, runs,
               plan);
}

void sort_by_rank(const DeviceCall& call, const IndexerParams& params) {
  cuda::launch(rank_kernel, sorting_shape<SortKey>(params.rows, params.topk), call.stream(), params.indices,
               params.scores, static_cast<int>(params.topk));
}

}  // namespace narrows::sm90

void narrows::sm90_prepare_indices(const DeviceCall& call, const PrepareParams& params) {
  cuda::launch(sm90::prepare_kernel, sm90::sorting_shape<uint32_t>(params.rows, params.width), call.stream(), params);
}
