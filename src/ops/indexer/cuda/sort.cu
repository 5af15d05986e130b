// The indexer's three sorting kernels. Each CTA sorts one row, with a bitonic sort in shared memory.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "cuda/sort.cuh"
#include "ops/indexer/cuda/chunk.h"
#include "ops/indexer/kernels.h"

namespace narrows::indexer {
namespace {

constexpr int kMaxThreads = kMaxTopK / cuda::kSortedPerThread;
/// -1, which sorts last when it is read as unsigned.
constexpr uint32_t kDropped = UINT32_MAX;

template <class Word>
cuda::LaunchConfig sort_launch_config(int64_t rows, int64_t width) {
  const int threads = cuda::sorting_threads(width);
  return {rows, threads, threads * static_cast<int>(sizeof(cuda::SortedRun<Word>))};
}

template <class Word>
__device__ __forceinline__ Word* sort_buffer() {
  extern __shared__ uint4 buffer[];
  return reinterpret_cast<Word*>(buffer);
}

/// Before the PDL wait. Otherwise the row's loads would only start after that of its length.
__device__ __forceinline__ void prefetch_row(const int32_t* values, int64_t count) {
  const int first = threadIdx.x * cuda::kSortedPerThread;
  if (first < count) cuda::prefetch_to_l2(values + first);
}

/// Sorts the values that `keeps` accepts, which must not be negative. The others become kDropped, at the end.
template <class Keeps>
__device__ __forceinline__ uint32_t* sort_kept(const int32_t* values, int64_t count, Keeps keeps) {
  auto* sorted = sort_buffer<uint32_t>();
  cuda::load_sorted(sorted, static_cast<int>(count), [&](int i) { return keeps(values[i]) ? values[i] : kDropped; });
  return sorted;
}

__global__ void __launch_bounds__(kMaxThreads) prepare_indices_kernel(const PrepareIndicesParams params) {
  const int64_t row = blockIdx.x;
  prefetch_row(params.indices + row * params.width, params.width);
  if (threadIdx.x == 0) cuda::prefetch_to_l2(params.position_words(row));
  cuda::pdl_launch_dependents_and_wait();
  const int64_t tokens = params.tokens(row);
  const uint32_t* sorted = sort_kept(params.indices + row * params.width, params.width,
                                     [&](int32_t key) { return params.is_visible(key, tokens); });
  for (int i = threadIdx.x; i < params.width; i += blockDim.x) params.out[row * params.width + i] = sorted[i];
}

/// Removes the duplicates from a sorted row, and pads it with kDropped.
__device__ __forceinline__ void drop_duplicates(uint32_t* sorted) {
  __shared__ cuda::BlockScan::Storage storage;
  const int first = threadIdx.x * cuda::kSortedPerThread;
  uint32_t own[cuda::kSortedPerThread];
  uint32_t count = 0;
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    own[i] = first + i > 0 && sorted[first + i] == sorted[first + i - 1] ? kDropped : sorted[first + i];
    count += own[i] == kDropped ? 0 : 1;
  }
  auto [out_index, total] = cuda::BlockScan(storage)(count);
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    if (own[i] != kDropped) sorted[out_index++] = own[i];
    if (first + i >= total) sorted[first + i] = kDropped;
  }
  __syncthreads();
}

/// Sorts and deduplicates a consumer row's visible candidates, and writes a plan that counts their visible keys.
__global__ void __launch_bounds__(kMaxThreads) sort_candidates_kernel(const __grid_constant__ IndexerParams params,
                                                                      int32_t* const candidates, RowView* const plan) {
  const int64_t row = blockIdx.x;
  const int count = static_cast<int>(params.given_count);
  const int32_t* given = params.given_candidates + row * count;
  int32_t* const to = candidates + row * count;
  prefetch_row(given, count);
  cuda::pdl_launch_dependents_and_wait();
  const RowView view = params.view(row);
  const int shift = __ffs(static_cast<int>(params.candidate_size)) - 1;
  const int newest = (view.visible - 1) >> shift;
  uint32_t* sorted =
      sort_kept(given, count, [newest](int32_t candidate) { return candidate >= 0 && candidate <= newest; });

  bool has_duplicates = false;
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    const int index = i * blockDim.x + threadIdx.x;
    has_duplicates |= index > 0 && sorted[index] == sorted[index - 1] && sorted[index] != kDropped;
  }
  if (__syncthreads_or(has_duplicates)) drop_duplicates(sorted);

  int kept = 0;  // Above 0 only in the thread that has the last candidate.
#pragma unroll
  for (int i = 0; i < cuda::kSortedPerThread; ++i) {
    const int index = i * blockDim.x + threadIdx.x;
    const uint32_t value = sorted[index];
    const uint32_t next = index + 1 < count ? sorted[index + 1] : kDropped;
    if (index < count) to[index] = static_cast<int32_t>(value);
    if (value != kDropped && next == kDropped) kept = index + 1;
  }
  if (kept > 0) {
    const int unseen = sorted[kept - 1] == static_cast<uint32_t>(newest) ? -view.visible & ((1 << shift) - 1) : 0;
    plan[row] = {view.sequence, (kept << shift) - unseen};
  } else if (threadIdx.x == 0 && sorted[0] == kDropped) {
    plan[row] = {view.sequence, 0};
  }
}

/// A whole row has the same index_offset, so its indices still break ties correctly.
__global__ void __launch_bounds__(kMaxThreads)
    sort_by_score_kernel(int32_t* const all_indices, const int64_t indices_stride, float* const all_scores,
                         const int topk) {
  cuda::pdl_launch_dependents_and_wait();
  int32_t* indices = all_indices + blockIdx.x * indices_stride;
  float* scores = all_scores + int64_t{blockIdx.x} * topk;
  auto* sorted = sort_buffer<SortKey>();
  cuda::load_sorted(sorted, topk, [&](int i) {
    return ~(indices[i] == -1 ? kEmptySortKey : sort_key(ordered_score(scores[i]), indices[i]));
  });
  for (int i = threadIdx.x; i < topk; i += blockDim.x) {
    indices[i] = index_of_sort_key(~sorted[i]);
    scores[i] = score_of_sort_key(~sorted[i]);
  }
}

}  // namespace

void sort_candidates(const DeviceCall& call, const IndexerParams& params, int32_t* candidates, RowView* plan) {
  cuda::launch(sort_candidates_kernel, sort_launch_config<uint32_t>(params.rows, params.given_count), call.stream(),
               params, candidates, plan);
}

void sort_by_score(const DeviceCall& call, const IndexerParams& params) {
  cuda::launch(sort_by_score_kernel, sort_launch_config<SortKey>(params.rows, params.topk), call.stream(),
               params.indices, params.indices_stride, params.scores, static_cast<int>(params.topk));
}

}  // namespace narrows::indexer

void narrows::cuda_prepare_indices(const DeviceCall& call, const PrepareIndicesParams& params) {
  cuda::launch(indexer::prepare_indices_kernel, indexer::sort_launch_config<uint32_t>(params.rows, params.width),
               call.stream(), params);
}
