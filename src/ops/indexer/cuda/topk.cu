// The top-k kernel: one CTA for each row's keys, and in a source call one more for its candidates.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/topk.cuh"

namespace narrows::indexer {
namespace {

/// The maximum score of each candidate but the newest, which may be incomplete and is always selected.
template <int kThreads>
__device__ __forceinline__ ScoreArray candidate_maxima(const IndexerChunk& chunk, float* scratch, int visible) {
  const int size = 1 << chunk.candidate_shift;
  const int count = max((visible - 1) >> chunk.candidate_shift, 0);
  const float* fine = size < kGroupKeys ? scratch : scratch + chunk.layout.scratch.group_max;
  const int factor = size < kGroupKeys ? size : size / kGroupKeys;
  if (factor == 1) return {fine, count, nullptr};
  float* candidate_max = scratch + chunk.layout.scratch.candidate_max;
#pragma unroll 4
  for (int candidate = threadIdx.x; candidate < count; candidate += kThreads) {
    float best = NAN;
#pragma unroll
    for (int i = 0; i < kMaxCandidateSize / kGroupKeys; ++i) {
      if (i < factor) best = fmaxf(best, fine[candidate * factor + i]);
    }
    candidate_max[candidate] = best;
  }
  __syncthreads();
  return {candidate_max, count, nullptr};
}

/// Returns the same shared memory pointer, through a shuffle. Otherwise ptxas rematerializes it at each use, from a
/// slow special register.
template <class Type>
__device__ __forceinline__ Type* pin_in_register(Type* pointer) {
  return static_cast<Type*>(__cvta_shared_to_generic(__shfl_sync(cuda::kFullMask, cuda::shared_address(pointer), 0)));
}

/// Where a CTA's results go, and how an index into the scores maps to a key's index.
struct Output {
  int32_t* indices;
  float* scores;  // May be null.
  int width;
  const int32_t* candidates;  // A consumer call's, or null.
  uint32_t offset;

  __device__ __forceinline__ static Output of_keys(const IndexerChunk& chunk, int row) {
    const IndexerParams& params = chunk.params;
    const int64_t first = (chunk.first_row + row) * params.topk;
    return {params.indices + first, params.scores == nullptr ? nullptr : params.scores + first,
            static_cast<int>(params.topk), chunk.candidates_of(row),
            params.index_offset == nullptr ? 0U : params.index_offset[chunk.first_row + row]};
  }

  __device__ __forceinline__ static Output of_candidates(const IndexerChunk& chunk, int row) {
    const int64_t count = chunk.params.num_candidates;
    return {chunk.params.candidates + (chunk.first_row + row) * count, nullptr, static_cast<int>(count), nullptr, 0};
  }

  __device__ __forceinline__ void write(const IndexerChunk& chunk, int out_index, uint32_t kept,
                                        const SharedScores::ThreadFragment& fragment) const {
    int keys[fragment.kLength];
#pragma unroll
    for (int i = 0; i < fragment.kLength; ++i) {
      const int index = (kept >> i & 1) != 0 ? fragment.index(i) : 0;
      keys[i] =
          candidates == nullptr ? index : chunk.key_in_candidate(candidates[index >> chunk.candidate_shift], index);
    }
#pragma unroll
    for (int i = 0; i < fragment.kLength; ++i) {
      if ((kept >> i & 1) == 0) continue;
      if (scores != nullptr) scores[out_index] = fragment.scores[i];
      indices[out_index++] = static_cast<int32_t>(keys[i] + offset);
    }
  }
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads, kThreads >= 512 ? 1 : 768 / kThreads)
    topk_kernel(const __grid_constant__ IndexerChunk chunk, const TopKCapacity capacity) {
  extern __shared__ __align__(16) float buffers[];
  __shared__ typename BlockTopK<kThreads>::Shared shared;
  cuda::pdl_launch_dependents();
  BlockTopK<kThreads> topk(*pin_in_register(&shared), pin_in_register(buffers), capacity);
  const bool for_candidates = blockIdx.x >= chunk.rows;
  const int row = blockIdx.x - (for_candidates ? chunk.rows : 0);
  float* const scratch = chunk.scratch_of(row);
  const int visible = chunk.params.view(chunk.first_row + row).visible;
  const Output output = for_candidates ? Output::of_candidates(chunk, row) : Output::of_keys(chunk, row);
  constexpr int kCandidatesPerCacheLine = 32;
  if (output.candidates != nullptr && kCandidatesPerCacheLine * threadIdx.x < chunk.params.given_count) {
    cuda::prefetch_to_l1(output.candidates + kCandidatesPerCacheLine * threadIdx.x);
  }
  cuda::pdl_wait();

  const ScoreArray array = for_candidates ? candidate_maxima<kThreads>(chunk, scratch, visible)
                                          : ScoreArray{scratch, visible, scratch + chunk.layout.scratch.group_max};
  const int count = topk.run(array, output.width - (for_candidates ? 1 : 0),
                             [&](int out_index, uint32_t kept, const SharedScores::ThreadFragment& fragment) {
                               output.write(chunk, out_index, kept, fragment);
                             });
  const int newest = for_candidates ? (visible - 1) >> chunk.candidate_shift : -1;
#pragma unroll 1
  for (int out_index = count + threadIdx.x; out_index < output.width; out_index += kThreads) {
    output.indices[out_index] = out_index == count ? newest : -1;
    if (output.scores != nullptr) output.scores[out_index] = -INFINITY;
  }
}

}  // namespace

void select_topk(const DeviceCall& call, const IndexerChunk& chunk) {
  const int blocks = chunk.rows * (chunk.params.num_candidates > 0 ? 2 : 1);
  // A CTA of 512 threads has an SM to itself. With many rows, CTAs of 256 idle less at their barriers.
  const int per_sm = static_cast<int>(ceil_div(blocks, call.gpu().sm_count));
  const int threads = per_sm > 2 ? 256 : 512;
  const TopKCapacity capacity = TopKCapacity::for_k(larger(chunk.params.topk, chunk.params.num_candidates));
  cuda::launch(threads == 256 ? topk_kernel<256> : topk_kernel<512>, {blocks, threads, capacity.bytes()}, call.stream(),
               chunk, capacity);
}

}  // namespace narrows::indexer
