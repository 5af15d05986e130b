// One selection of a top-k kernel, of a row's keys or of its candidates, and where its results go.
#pragma once

#include "cuda/global_memory.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer {

/// Returns the same shared memory pointer, through a shuffle. Otherwise ptxas rematerializes it at each use, from a
/// slow special register.
template <class Type>
__device__ __forceinline__ Type* pin_in_register(Type* pointer) {
  return static_cast<Type*>(__cvta_shared_to_generic(__shfl_sync(cuda::kFullMask, cuda::shared_address(pointer), 0)));
}

struct TopKTask {
  bool for_candidates;
  int row;  // In the chunk.

  __device__ __forceinline__ static TopKTask of(const IndexerChunk& chunk, int number) {
    return {number >= chunk.rows, number >= chunk.rows ? number - chunk.rows : number};
  }

  [[nodiscard]] __device__ __forceinline__ int visible(const IndexerChunk& chunk) const {
    return chunk.params.view(chunk.first_row + row).visible;
  }

  /// How many to select. The newest candidate is not among them: TopKOutput::pad adds it.
  [[nodiscard]] __device__ __forceinline__ int k(const IndexerChunk& chunk) const {
    return static_cast<int>(for_candidates ? chunk.params.num_candidates - 1 : chunk.params.topk);
  }

  /// What follows the results.
  [[nodiscard]] __device__ __forceinline__ int newest(const IndexerChunk& chunk, int visible) const {
    return for_candidates ? (visible - 1) >> chunk.candidate_shift : -1;
  }
};

/// Where a task's results go, and how an index into its scores maps to a key's index.
struct TopKOutput {
  int32_t* indices;
  float* scores;         // May be null.
  const int32_t* given;  // A consumer call's candidates, or null.
  int width;
  uint32_t offset;

  __device__ __forceinline__ static TopKOutput of(const IndexerChunk& chunk, TopKTask task) {
    const IndexerParams& params = chunk.params;
    const int64_t row = chunk.first_row + task.row;
    if (task.for_candidates) {
      return {params.candidates + row * params.candidates_stride, nullptr, nullptr, task.k(chunk) + 1, 0};
    }
    return {params.indices + row * params.indices_stride,
            params.scores == nullptr ? nullptr : params.scores + row * params.topk, chunk.candidates_of(task.row),
            task.k(chunk), params.index_offset == nullptr ? 0U : params.index_offset[row]};
  }

  __device__ __forceinline__ void prefetch_given(const IndexerChunk& chunk) const {
    constexpr int kCandidatesPerCacheLine = 32;
    const int first = kCandidatesPerCacheLine * threadIdx.x;
    if (first < static_cast<int>(chunk.params.given_count)) cuda::prefetch_to_l1(given + first);
  }

  [[nodiscard]] __device__ __forceinline__ int32_t key(const IndexerChunk& chunk, int index) const {
    const int in_sequence =
        given == nullptr ? index : chunk.key_in_candidate(given[index >> chunk.candidate_shift], index);
    return static_cast<int32_t>(in_sequence + offset);
  }

  /// Fills the row behind its `count` results. The caller is number `thread` of the `threads` that do so.
  __device__ __forceinline__ void pad(int count, int newest, int thread, int threads) const {
#pragma unroll 1
    for (int out_index = count + thread; out_index < width; out_index += threads) {
      indices[out_index] = out_index == count ? newest : -1;
      if (scores != nullptr) scores[out_index] = -INFINITY;
    }
  }
};

}  // namespace narrows::indexer
