// The lists of scores that selection reads, in scratch or shared memory. Their positions stand for rising places.
#pragma once

#include "ops/indexer/sm90/plan.h"

namespace narrows::sm90 {

/// Ranks as ordered_score does, in half the instructions. Adding zero turns -0 into +0, and every NaN into 0x7FFFFFFF,
/// which the final increment wraps round to the lowest grade.
__device__ __forceinline__ OrderedScore quick_grade(float score) {
  const uint32_t bits = float_bits(__fadd_rn(score, 0));
  return (bits ^ (static_cast<int32_t>(bits) >> 31 | kSignBit)) + 1;
}

/// NaN for the grades below that of -inf.
__device__ __forceinline__ float score_of_quick_grade(OrderedScore grade) {
  return bits_float((grade - 1) ^ (static_cast<int32_t>(-grade) >> 31 | kSignBit));
}

__device__ __forceinline__ void load_four(float* to, const float* from) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

/// Consecutive positions of a list, in a thread's registers. Each kRun of them are consecutive places too.
template <int kPositions, int kRun>
struct Stretch {
  static constexpr int kLength = kPositions;

  float scores[kPositions];
  int first_places[kPositions / kRun];

  [[nodiscard]] __device__ __forceinline__ int place(int i) const { return first_places[i / kRun] + i % kRun; }
};

/// Some octets of an array in scratch memory, which has room to the end of its last octet.
struct ListedOctets {
  using Share = Stretch<32, kOctet>;

  const float* scores;
  const int* octets;  // Null means all of them.
  int positions;

  [[nodiscard]] __device__ __forceinline__ int place(int position) const {
    return octets == nullptr ? position : octets[position >> 3] * kOctet + (position & 7);
  }

  [[nodiscard]] __device__ __forceinline__ const float* address(int position) const {
    __builtin_assume(__isGlobal(scores));
    return scores + place(position);
  }

  /// Octets past the end repeat the first.
  [[nodiscard]] __device__ __forceinline__ Share share_from(int first) const {
    __builtin_assume(__isGlobal(scores));
    Share share;
#pragma unroll
    for (int i = 0; i < Share::kLength; i += kOctet) {
      share.first_places[i / kOctet] = place((first + i < positions ? first + i : first) & -kOctet);
      load_four(share.scores + i, scores + share.place(i));
      load_four(share.scores + i + 4, scores + share.place(i) + 4);
    }
    return share;
  }
};

/// Scores and their places in shared memory, with room to the next multiple of four.
struct ListedScores {
  using Share = Stretch<4, 1>;

  const float* scores;
  const int* places;
  int positions;

  [[nodiscard]] __device__ __forceinline__ const float* address(int position) const { return scores + position; }

  [[nodiscard]] __device__ __forceinline__ Share share_from(int first) const {
    const int4 four = *reinterpret_cast<const int4*>(places + first);
    Share share{{}, {four.x, four.y, four.z, four.w}};
    load_four(share.scores, scores + first);
    return share;
  }
};

/// Calls visit(grade, exists) for this thread's part of a list. Up to three past the end do not exist.
template <int kThreads, class Listed, class Visit>
__device__ __forceinline__ void for_each_grade(const Listed& listed, Visit visit) {
#pragma unroll(std::is_same_v <Listed, ListedOctets> ? 2 : 1)
  for (int first = 4 * threadIdx.x; first < listed.positions; first += 4 * kThreads) {
    float scores[4];
    load_four(scores, listed.address(first));
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(quick_grade(scores[i]), i == 0 || first + i < listed.positions);
  }
}

}  // namespace narrows::sm90
