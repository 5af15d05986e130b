// GPU access to the rows of residual streams, in vectors of eight columns.
#pragma once

#include "cuda/float_types.h"
#include "cuda/global_memory.cuh"
#include "cuda/vectors.cuh"
#include "cuda/warp.cuh"
#include "kernels/residual/view.h"

namespace narrows::cuda {

inline constexpr int kVectorPairs = kVector / 2;
/// About as many tokens as get a CTA before the previous kernel ends. Only those gain from a prefetch.
inline constexpr int kEarlyTokens = 128;

template <DType kType>
__device__ __forceinline__ FloatVector<kType>& vector_at(uint8_t* row, int vector) {
  return reinterpret_cast<FloatVector<kType>*>(row)[vector];
}

/// Loads data that is read once, with a 256-byte L2 prefetch. Pass kAllocate if this thread comes back for the
/// neighbouring bytes. If `wanted` is false, nothing is read and the result is zeros.
template <DType kType, L1Policy kPolicy = L1Policy::kNoAllocate>
__device__ __forceinline__ FloatVector<kType> load_vector_once(uint8_t* row, int vector, bool wanted = true) {
  FloatVector<kType> loaded = {};
#pragma unroll
  for (int i = 0; i < sizeof(loaded) / 4; i += 4) {
    load_16_prefetch_256_if<kPolicy>(wanted, loaded.words + i, vector_at<kType>(row, vector).words + i);
  }
  return loaded;
}

/// Σ factors[i] · vectors[i], rounded once.
template <DType kType, int kCount>
__device__ __forceinline__ FloatVector<kType> weighted_sum(const FloatVector<kType> (&vectors)[kCount],
                                                           const float (&factors)[kCount]) {
  FloatVector<kType> result;
#pragma unroll
  for (int pair = 0; pair < kVectorPairs; ++pair) {
    float2 sum = {factors[0] * vectors[0].pair(pair).x, factors[0] * vectors[0].pair(pair).y};
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      sum = {fmaf(factors[i], vectors[i].pair(pair).x, sum.x), fmaf(factors[i], vectors[i].pair(pair).y, sum.y)};
    }
    result.set_pair(pair, sum.x, sum.y);
  }
  return result;
}

}  // namespace narrows::cuda
