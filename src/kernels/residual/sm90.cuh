// Rows of residual streams, eight columns to a thread.
#pragma once

#include "cuda/float_types.h"
#include "cuda/vectors.cuh"
#include "cuda/warp.cuh"
#include "kernels/norm_rope_store/piece.cuh"
#include "kernels/residual/rows.h"

namespace narrows::sm90 {

inline constexpr int kVectorPairs = cuda::kVector / 2;
/// About as many as start before the previous kernel ends.
inline constexpr int kEarlyTokens = 128;

template <DType kType>
__device__ __forceinline__ cuda::FloatVector<kType>& vector_at(uint8_t* row, int vector) {
  return reinterpret_cast<cuda::FloatVector<kType>*>(row)[vector];
}

/// Whether a thread's neighbours ask for the bytes around its own at the same time, or it comes back for them.
enum class Neighbours { kNow, kLater };

#define NARROWS_LOAD_IF(hints)                                                                                    \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.global" hints ".v4.b32 {%0, %1, %2, %3}, [%4];\n}" \
               : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])                                               \
               : "l"(from), "r"(static_cast<int>(wanted))                                                         \
               : "memory")

/// For data that is read once. L2 fetches the 256 bytes around it, which the caches keep only if they are needed later.
/// Unless `wanted`, nothing is read and the result is zeros.
template <DType kType, Neighbours kNeighbours = Neighbours::kNow>
__device__ __forceinline__ cuda::FloatVector<kType> stream_vector(uint8_t* row, int vector, bool wanted = true) {
  cuda::FloatVector<kType> loaded = {};
#pragma unroll
  for (int i = 0; i < sizeof(loaded) / 4; i += 4) {
    const uint32_t* from = vector_at<kType>(row, vector).words + i;
    uint32_t* to = loaded.words + i;
    if constexpr (kNeighbours == Neighbours::kNow) {
      NARROWS_LOAD_IF(".L1::no_allocate.L2::256B");
    } else {
      NARROWS_LOAD_IF(".L2::256B");
    }
  }
  return loaded;
}

#undef NARROWS_LOAD_IF

/// Σ factors[i] · vectors[i], rounded once.
template <DType kType, int kCount>
__device__ __forceinline__ cuda::FloatVector<kType> weighted_sum(const cuda::FloatVector<kType> (&vectors)[kCount],
                                                                 const float (&factors)[kCount]) {
  cuda::FloatVector<kType> result;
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

/// Over each aligned group of kLanes lanes. All of them get the same bits.
template <int kLanes = cuda::kWarpSize>
__device__ __forceinline__ float sum_of_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(cuda::kFullMask, value, step);
  return value;
}

}  // namespace narrows::sm90
