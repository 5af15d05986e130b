// A thread's place in a Walk, and the loads and stores of its vectors.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"
#include "cuda/warp.cuh"
#include "ops/quantize/sm90/walk.h"

namespace narrows::sm90 {

using cuda::CodeVector;
using cuda::FloatVector;
static_assert(Walk::kVector == cuda::kVector);

class Team {
 public:
  /// `teams_per_unit` is the number of pieces, unless a team loops over several.
  __device__ Team(const QuantizeParams& params, const Walk& walk, int64_t teams_per_unit)
      : params_(params), walk_(walk) {
    int64_t team = blockIdx.x;
    lane = threadIdx.x;
    if (walk.lanes <= cuda::kWarpSize) {
      team = (team * Walk::kUsualThreads + threadIdx.x) >> (__ffs(walk.lanes) - 1);
      lane &= walk.lanes - 1;
    }
    const int64_t unit_index = teams_per_unit == 1 ? team : team / teams_per_unit;
    piece = team - unit_index * teams_per_unit;
    // Spare teams at the end of the last block get an empty unit.
    if (unit_index < params.grid.units()) unit = params.grid.unit(unit_index);
  }

  __device__ Share share() const { return walk_.share(params_, unit, piece, lane); }

  /// Whether a share can move as vectors. The others, which are ragged or unaligned, go an element at a time.
  __device__ bool is_whole(const Share& share) const { return walk_.aligned && share.last_size == Walk::kVector; }

  /// Calls body(float index, row of codes, place in that row) for every element.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const Share& share, Body body) const {
#pragma unroll 1
    for (int i = 0; i < share.vectors; ++i) {
      uint8_t* codes = params_.codes + share.code_byte + i * walk_.code_step;
#pragma unroll 1
      for (int place = 0; place < (i == share.vectors - 1 ? share.last_size : share.size); ++place) {
        body(share.float_index + i * walk_.float_step + place, codes, place);
      }
    }
  }

  /// The largest of all lanes' values, in every lane. At most once a kernel.
  __device__ uint32_t largest(uint32_t value) const {
    if (walk_.lanes < cuda::kWarpSize) {
      for (int step = 1; step < walk_.lanes; step *= 2)
        value = max(value, __shfl_xor_sync(cuda::kFullMask, value, step));
      return value;
    }
    value = __reduce_max_sync(cuda::kFullMask, value);
    if (walk_.lanes == cuda::kWarpSize) return value;
    __shared__ uint32_t by_warp[Walk::kMaxLanes / cuda::kWarpSize];
    const int place = lane % cuda::kWarpSize;
    if (place == 0) by_warp[lane / cuda::kWarpSize] = value;
    __syncthreads();
    return __reduce_max_sync(cuda::kFullMask, place < walk_.lanes / cuda::kWarpSize ? by_warp[place] : 0);
  }

  Unit unit;
  int64_t piece;
  int lane;

 private:
  const QuantizeParams& params_;
  const Walk& walk_;
};

/// Vector `i` of a whole share.
template <DType kType>
__device__ __forceinline__ FloatVector<kType>& floats_at(const QuantizeParams& params, const Walk& walk,
                                                         const Share& share, int i) {
  return *reinterpret_cast<FloatVector<kType>*>(static_cast<char*>(params.floats) +
                                                (share.float_index + i * walk.float_step) * FloatVector<kType>::kBytes);
}

template <CodeType kType>
__device__ __forceinline__ CodeVector<kType>& codes_at(const QuantizeParams& params, const Walk& walk,
                                                       const Share& share, int i) {
  return *reinterpret_cast<CodeVector<kType>*>(params.codes + share.code_byte + i * walk.code_step);
}

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

/// Calls body(float type, code type) with both as constants. MXFP8 has the codes of FP8, and shares its kernels.
template <class Body>
void with_types(const QuantizeParams& params, Body body) {
  const auto with_code = [&](auto floats) {
    switch (params.rule.type) {
      case CodeType::kInt8:
        return body(floats, Constant<CodeType::kInt8>());
      case CodeType::kInt4:
        return body(floats, Constant<CodeType::kInt4>());
      case CodeType::kHiFloat8:
        return body(floats, Constant<CodeType::kHiFloat8>());
      case CodeType::kMxFp4:
        return body(floats, Constant<CodeType::kMxFp4>());
      default:
        return body(floats, Constant<CodeType::kFp8>());
    }
  };
  if (params.float_dtype == DType::kFloat32) return with_code(Constant<DType::kFloat32>());
  if (params.float_dtype == DType::kBFloat16) return with_code(Constant<DType::kBFloat16>());
  with_code(Constant<DType::kFloat16>());
}

}  // namespace narrows::sm90
