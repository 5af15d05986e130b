// A thread's position in a ThreadMap, and the loads and stores of its vectors.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"
#include "cuda/warp.cuh"
#include "ops/quantize/cuda/thread_map.h"

namespace narrows::cuda {

static_assert(ThreadMap::kVector == kVector);

/// The threads that hold one chunk: part of a warp, or a whole CTA.
class ThreadGroup {
 public:
  /// `thread_groups_per_scale` is the number of chunks in a scale group, unless these threads loop over several.
  __device__ ThreadGroup(const QuantizeParams& params, const ThreadMap& map, int64_t thread_groups_per_scale)
      : params_(params), map_(map) {
    int64_t index = blockIdx.x;
    lane = threadIdx.x;
    if (map.lanes <= kWarpSize) {
      index = (index * ThreadMap::kUsualThreads + threadIdx.x) >> (__ffs(map.lanes) - 1);
      lane &= map.lanes - 1;
    }
    const int64_t group_index = thread_groups_per_scale == 1 ? index : index / thread_groups_per_scale;
    chunk = index - group_index * thread_groups_per_scale;
    // Idle threads at the end of the last CTA get an empty scale group.
    if (group_index < params.grid.groups()) group = params.grid.group(group_index);
  }

  __device__ ThreadSlice slice() const { return map_.slice(params_, group, chunk, lane); }

  /// Whether a slice can move as vectors. Ragged or unaligned ones go an element at a time.
  __device__ bool is_vectorized(const ThreadSlice& slice) const {
    return map_.aligned && slice.last_size == ThreadMap::kVector;
  }

  /// Calls body(index in `floats`, the vector's codes, column in the vector) for every element.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const ThreadSlice& slice, Body body) const {
#pragma unroll 1
    for (int i = 0; i < slice.vectors; ++i) {
      uint8_t* codes = params_.codes + slice.code_byte + i * map_.code_step;
#pragma unroll 1
      for (int column = 0; column < (i == slice.vectors - 1 ? slice.last_size : slice.size); ++column) {
        body(slice.float_index + i * map_.float_step + column, codes, column);
      }
    }
  }

  /// Gives every thread the maximum over the thread group. Its shared memory is not reused, so call it once a kernel.
  __device__ uint32_t reduce_max(uint32_t value) const {
    if (map_.lanes < kWarpSize) {
      for (int step = 1; step < map_.lanes; step *= 2) value = max(value, __shfl_xor_sync(kFullMask, value, step));
      return value;
    }
    value = __reduce_max_sync(kFullMask, value);
    if (map_.lanes == kWarpSize) return value;
    __shared__ uint32_t by_warp[ThreadMap::kMaxLanes / kWarpSize];
    const int warp_lane = lane % kWarpSize;
    if (warp_lane == 0) by_warp[lane / kWarpSize] = value;
    __syncthreads();
    return __reduce_max_sync(kFullMask, warp_lane < map_.lanes / kWarpSize ? by_warp[warp_lane] : 0);
  }

  ScaleGroup group;
  int64_t chunk;
  int lane;

 private:
  const QuantizeParams& params_;
  const ThreadMap& map_;
};

/// Vector `i` of a vectorized slice.
template <DType kType>
__device__ __forceinline__ FloatVector<kType>& floats_at(const QuantizeParams& params, const ThreadMap& map,
                                                         const ThreadSlice& slice, int i) {
  return *reinterpret_cast<FloatVector<kType>*>(static_cast<char*>(params.floats) +
                                                (slice.float_index + i * map.float_step) * FloatVector<kType>::kBytes);
}

template <CodeType kType>
__device__ __forceinline__ CodeVector<kType>& codes_at(const QuantizeParams& params, const ThreadMap& map,
                                                       const ThreadSlice& slice, int i) {
  return *reinterpret_cast<CodeVector<kType>*>(params.codes + slice.code_byte + i * map.code_step);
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

}  // namespace narrows::cuda
