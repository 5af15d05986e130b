// The selecting kernel: a block for each row's keys, and in a source one more for its candidates.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/sm90/best.cuh"
#include "ops/indexer/sm90/launch.h"

namespace narrows::sm90 {
namespace {

/// The best score of each candidate but the newest, which alone may be incomplete.
template <int kThreads>
__device__ __forceinline__ ScoreArray rate_candidates(const IndexerChunk& chunk, float* scratch, int visible) {
  const int size = 1 << chunk.run_shift;
  const int count = max((visible - 1) >> chunk.run_shift, 0);
  const float* fine = size < kOctet ? scratch : scratch + chunk.layout.scratch.maxima;
  const int factor = size < kOctet ? size : size / kOctet;
  if (factor == 1) return {fine, count, nullptr};
  float* ratings = scratch + chunk.layout.scratch.ratings;
#pragma unroll 4
  for (int candidate = threadIdx.x; candidate < count; candidate += kThreads) {
    float best = NAN;
#pragma unroll
    for (int i = 0; i < kMaxCandidate / kOctet; ++i) {
      if (i < factor) best = fmaxf(best, fine[candidate * factor + i]);
    }
    ratings[candidate] = best;
  }
  __syncthreads();
  return {ratings, count, nullptr};
}

/// The same pointer into shared memory. Otherwise the assembler derives it anew at each use, from a slow register.
template <class Type>
__device__ __forceinline__ Type* held(Type* pointer) {
  return static_cast<Type*>(__cvta_shared_to_generic(__shfl_sync(cuda::kFullMask, cuda::shared_address(pointer), 0)));
}

/// Where a block's results go, and how a place becomes an index.
struct Results {
  int32_t* indices;
  float* scores;  // May be null.
  int slots;
  const int32_t* runs;
  uint32_t offset;

  __device__ __forceinline__ static Results of_keys(const IndexerChunk& chunk, int row) {
    const IndexerParams& params = chunk.params;
    const int64_t first = (chunk.first_row + row) * params.topk;
    return {params.indices + first, params.scores == nullptr ? nullptr : params.scores + first,
            static_cast<int>(params.topk), chunk.runs_of(row),
            params.index_offset == nullptr ? 0U : params.index_offset[chunk.first_row + row]};
  }

  __device__ __forceinline__ static Results of_candidates(const IndexerChunk& chunk, int row) {
    const int64_t count = chunk.params.num_candidates;
    return {chunk.params.candidates + (chunk.first_row + row) * count, nullptr, static_cast<int>(count), nullptr, 0};
  }

  __device__ __forceinline__ void write(const IndexerChunk& chunk, int slot, uint32_t kept,
                                        const ListedScores::Share& share) const {
    int keys[share.kLength];
#pragma unroll
    for (int i = 0; i < share.kLength; ++i) {
      const int place = (kept >> i & 1) != 0 ? share.place(i) : 0;
      keys[i] = runs == nullptr ? place : chunk.key_in_run(runs[place >> chunk.run_shift], place);
    }
#pragma unroll
    for (int i = 0; i < share.kLength; ++i) {
      if ((kept >> i & 1) == 0) continue;
      if (scores != nullptr) scores[slot] = share.scores[i];
      indices[slot++] = static_cast<int32_t>(keys[i] + offset);
    }
  }
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads, kThreads >= 512 ? 1 : 768 / kThreads)
    select_kernel(const __grid_constant__ IndexerChunk chunk, const ListRoom room) {
  extern __shared__ __align__(16) float lists[];
  __shared__ typename Selector<kThreads>::Shared shared;
  cuda::pdl_launch_dependents();
  Selector<kThreads> selector(*held(&shared), held(lists), room);
  const bool for_candidates = blockIdx.x >= chunk.rows;
  const int row = blockIdx.x - (for_candidates ? chunk.rows : 0);
  float* const scratch = chunk.scratch_of(row);
  const int visible = chunk.params.view(chunk.first_row + row).visible;
  const Results results = for_candidates ? Results::of_candidates(chunk, row) : Results::of_keys(chunk, row);
  constexpr int kRunsInLine = 32;
  if (results.runs != nullptr && kRunsInLine * threadIdx.x < chunk.params.given_count) {
    cuda::prefetch_to_l1(results.runs + kRunsInLine * threadIdx.x);
  }
  cuda::pdl_wait();

  const ScoreArray array = for_candidates ? rate_candidates<kThreads>(chunk, scratch, visible)
                                          : ScoreArray{scratch, visible, scratch + chunk.layout.scratch.maxima};
  const int count = selector.keep_best(
      array, results.slots - (for_candidates ? 1 : 0),
      [&](int slot, uint32_t kept, const ListedScores::Share& share) { results.write(chunk, slot, kept, share); });
  const int newest = for_candidates ? (visible - 1) >> chunk.run_shift : -1;
#pragma unroll 1
  for (int slot = count + threadIdx.x; slot < results.slots; slot += kThreads) {
    results.indices[slot] = slot == count ? newest : -1;
    if (results.scores != nullptr) results.scores[slot] = -INFINITY;
  }
}

}  // namespace

void select_from_chunk(const DeviceCall& call, const IndexerChunk& chunk) {
  const int blocks = chunk.rows * (chunk.params.num_candidates > 0 ? 2 : 1);
  // The largest blocks have an SM to themselves. Where many must share one, smaller blocks idle less at their barriers.
  const int per_sm = static_cast<int>(ceil_div(blocks, call.gpu().sm_count));
  const int threads = per_sm > 2 ? 256 : 512;
  const ListRoom room = ListRoom::to_keep(larger(chunk.params.topk, chunk.params.num_candidates));
  cuda::launch(threads == 256 ? select_kernel<256> : select_kernel<512>, {blocks, threads, room.bytes()}, call.stream(),
               chunk, room);
}

}  // namespace narrows::sm90
