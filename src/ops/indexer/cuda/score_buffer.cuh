// The buffers of scores that top-k reads, in global or shared memory. A position is an offset into a buffer, and an
// index is the key that the position stands for. Indices ascend with positions.
#pragma once

#include "ops/indexer/cuda/chunk.h"

namespace narrows::indexer {

/// Orders scores as ordered_score does, in half the instructions, but with other values. Adding zero makes -0 into +0,
/// and every NaN into 0x7FFFFFFF, which the final increment wraps around to 0.
__device__ __forceinline__ OrderedScore fast_ordered_score(float score) {
  const uint32_t bits = float_bits(__fadd_rn(score, 0));
  return (bits ^ (static_cast<int32_t>(bits) >> 31 | kSignBit)) + 1;
}

/// The inverse. Values below that of -inf give NaN.
__device__ __forceinline__ float score_of_fast_ordered(OrderedScore ordered) {
  return bits_float((ordered - 1) ^ (static_cast<int32_t>(-ordered) >> 31 | kSignBit));
}

__device__ __forceinline__ void load_four(float* to, const float* from) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

/// Consecutive positions of a buffer, in one thread's registers. Each kRun of them have consecutive indices too.
template <int kScores, int kRun>
struct Fragment {
  static constexpr int kLength = kScores;

  float scores[kScores];
  int first_indices[kScores / kRun];

  [[nodiscard]] __device__ __forceinline__ int index(int i) const { return first_indices[i / kRun] + i % kRun; }
};

/// A list of groups of 8, from an array of scores in global memory. The array is padded to a whole group.
struct GlobalScores {
  using ThreadFragment = Fragment<32, kGroupKeys>;

  const float* scores;
  const int* groups;  // Null means all groups.
  int size;

  [[nodiscard]] __device__ __forceinline__ int index(int position) const {
    return groups == nullptr ? position : groups[position >> 3] * kGroupKeys + (position & 7);
  }

  [[nodiscard]] __device__ __forceinline__ const float* address(int position) const {
    __builtin_assume(__isGlobal(scores));
    return scores + index(position);
  }

  /// Groups past the end of the buffer repeat the fragment's first.
  [[nodiscard]] __device__ __forceinline__ ThreadFragment load_fragment(int first) const {
    __builtin_assume(__isGlobal(scores));
    ThreadFragment fragment;
#pragma unroll
    for (int i = 0; i < ThreadFragment::kLength; i += kGroupKeys) {
      fragment.first_indices[i / kGroupKeys] = index((first + i < size ? first + i : first) & -kGroupKeys);
      load_four(fragment.scores + i, scores + fragment.index(i));
      load_four(fragment.scores + i + 4, scores + fragment.index(i) + 4);
    }
    return fragment;
  }
};

/// Scores and their indices in shared memory, padded to a multiple of four.
struct SharedScores {
  using ThreadFragment = Fragment<4, 1>;

  const float* scores;
  const int* indices;
  int size;

  [[nodiscard]] __device__ __forceinline__ const float* address(int position) const { return scores + position; }

  [[nodiscard]] __device__ __forceinline__ ThreadFragment load_fragment(int first) const {
    const int4 four = *reinterpret_cast<const int4*>(indices + first);
    ThreadFragment fragment{{}, {four.x, four.y, four.z, four.w}};
    load_four(fragment.scores, scores + first);
    return fragment;
  }
};

/// Calls visit(ordered_score, exists) for this thread's part of a buffer. Loads are four wide, so up to three calls
/// past the end have `exists` false.
template <int kThreads, class Buffer, class Visit>
__device__ __forceinline__ void for_each_score(const Buffer& buffer, Visit visit) {
#pragma unroll(std::is_same_v <Buffer, GlobalScores> ? 2 : 1)
  for (int first = 4 * threadIdx.x; first < buffer.size; first += 4 * kThreads) {
    float scores[4];
    load_four(scores, buffer.address(first));
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(fast_ordered_score(scores[i]), i == 0 || first + i < buffer.size);
  }
}

}  // namespace narrows::indexer
