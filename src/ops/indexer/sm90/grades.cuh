// Arrays of scores in scratch memory, read as integers that rank alike.
#pragma once

#include "ops/indexer/sm90/plan.h"

namespace narrows::sm90 {

/// Ranks as grade_of does, in half the instructions. Adding zero turns -0 into +0, and every NaN into 0x7FFFFFFF, which
/// the final increment wraps round to the lowest grade.
__device__ __forceinline__ Grade quick_grade(float score) {
  const uint32_t bits = float_bits(__fadd_rn(score, 0));
  return (bits ^ (static_cast<int32_t>(bits) >> 31 | kSignBit)) + 1;
}

struct alignas(16) Octet {
  Grade grades[kOctet];
};

/// Scores or quick grades, with room to the end of their last octet.
struct GradeArray {
  const uint32_t* words;
  int length;
  bool holds_scores;

  [[nodiscard]] __device__ __forceinline__ int last_octet() const { return (length - 1) >> 3; }

  [[nodiscard]] __device__ __forceinline__ Grade at(int place) const {
    return holds_scores ? quick_grade(bits_float(words[place])) : words[place];
  }

  [[nodiscard]] __device__ __forceinline__ Octet load(int number) const {
    __builtin_assume(__isGlobal(words));
    const auto* from = reinterpret_cast<const uint4*>(words) + 2 * number;
    const uint4 halves[] = {from[0], from[1]};
    return bits_as<Octet>(halves);
  }

  /// What `load` gave, as grades. Places past the end get the lowest, and lose every tie by coming last.
  [[nodiscard]] __device__ __forceinline__ Octet graded(Octet octet, bool is_last) const {
    if (holds_scores) {
#pragma unroll
      for (Grade& grade : octet.grades) grade = quick_grade(bits_float(grade));
    }
    if (is_last) {
#pragma unroll
      for (int i = 1; i < kOctet; ++i) octet.grades[i] = i < length - last_octet() * kOctet ? octet.grades[i] : 0;
    }
    return octet;
  }
};

}  // namespace narrows::sm90
