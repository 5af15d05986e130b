// One selection of a top-k kernel: a row's keys, or its candidates. It says where the scores are and writes the
// results.
#pragma once

#include "cuda/global_memory.cuh"
#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer {

/// It may be made before the PDL wait, since the scoring kernel waits before it lets the top-k kernel start.
class TopKTask {
 public:
  __device__ __forceinline__ TopKTask(const IndexerChunk& chunk, int number)
      : chunk_(chunk), for_candidates_(number >= chunk.rows) {
    const IndexerParams& params = chunk.params;
    const int row_in_chunk = number - (for_candidates_ ? chunk.rows : 0);
    const int64_t row = chunk.first_row + row_in_chunk;
    scratch_ = chunk.scratch_of(row_in_chunk);
    visible_ = params.view(row).visible;
    if (for_candidates_) {
      indices_ = params.candidates + row * params.candidates_stride;
      width_ = static_cast<int>(params.num_candidates);
      return;
    }
    indices_ = params.indices + row * params.indices_stride;
    width_ = static_cast<int>(params.topk);
    if (params.scores != nullptr) scores_ = params.scores + row * params.topk;
    if (params.index_offset != nullptr) offset_ = params.index_offset[row];
    given_ = chunk.candidates_of(row_in_chunk);
    constexpr int kCandidatesPerCacheLine = 32;
    if (kCandidatesPerCacheLine * threadIdx.x < params.given_count) {
      cuda::prefetch_to_l1(given_ + kCandidatesPerCacheLine * threadIdx.x);
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool for_candidates() const { return for_candidates_; }
  [[nodiscard]] __device__ __forceinline__ int visible() const { return visible_; }
  [[nodiscard]] __device__ __forceinline__ float* scratch() const { return scratch_; }
  [[nodiscard]] __device__ __forceinline__ const float* group_max() const {
    return scratch_ + chunk_.layout.scratch.group_max;
  }

  /// How many to select. The newest candidate is not among them: `pad` adds it.
  [[nodiscard]] __device__ __forceinline__ int k() const { return width_ - (for_candidates_ ? 1 : 0); }

  /// Writes the elements of a fragment that the bit mask `kept` names, from `out_index` on.
  template <class Fragment>
  __device__ __forceinline__ void write(int out_index, uint32_t kept, const Fragment& fragment) const {
    int keys[Fragment::kLength];
#pragma unroll
    for (int i = 0; i < Fragment::kLength; ++i) {
      const int index = (kept >> i & 1) != 0 ? fragment.index(i) : 0;
      keys[i] = given_ == nullptr ? index : chunk_.key_in_candidate(given_[index >> chunk_.candidate_shift], index);
    }
#pragma unroll
    for (int i = 0; i < Fragment::kLength; ++i) {
      if ((kept >> i & 1) == 0) continue;
      if (scores_ != nullptr) scores_[out_index] = fragment.score(i);
      indices_[out_index++] = static_cast<int32_t>(keys[i] + offset_);
    }
  }

  /// Fills the row behind its `count` results. The caller is number `thread` of the `threads` that do so.
  __device__ __forceinline__ void pad(int count, int thread, int threads) const {
    const int newest = for_candidates_ ? (visible_ - 1) >> chunk_.candidate_shift : -1;
#pragma unroll 1
    for (int out_index = count + thread; out_index < width_; out_index += threads) {
      indices_[out_index] = out_index == count ? newest : -1;
      if (scores_ != nullptr) scores_[out_index] = -INFINITY;
    }
  }

 private:
  const IndexerChunk& chunk_;
  const bool for_candidates_;
  float* scratch_;
  int visible_;
  int32_t* indices_;
  int width_;
  float* scores_ = nullptr;
  const int32_t* given_ = nullptr;  // A consumer call's candidates.
  uint32_t offset_ = 0;
};

}  // namespace narrows::indexer
