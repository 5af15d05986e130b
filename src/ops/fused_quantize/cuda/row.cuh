// The steps of a row that is held in registers from its load to its codes.
#pragma once

#include "core/views.h"
#include "cuda/activation.cuh"
#include "cuda/encode.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "cuda/weight_prefetch.cuh"
#include "formats/schemes.h"
#include "ops/fused_quantize/params.h"

namespace narrows::cuda {

inline constexpr int kBlockLanes = kScaleBlock / kVector;

struct CodeArgs {
  uint64_t* codes;
  CodeType type;
  bool in_blocks;
  float* scales;
  int64_t scale_row_stride;
  int64_t scale_block_stride;
  detail::WeightPrefetch prefetch;
};

template <class Params>
CodeArgs make_code_args(const FusedQuantizeProblem<Params>& problem) {
  const bool in_blocks = problem.out.scale.rank() == problem.out.values.rank();
  const Tensor scale = in_blocks ? problem.out.scale : repeat(problem.out.scale, -1, 1);
  return {.codes = static_cast<uint64_t*>(problem.out.values.data),
          .type = problem.format.type,
          .in_blocks = in_blocks,
          .scales = static_cast<float*>(scale.data),
          .scale_row_stride = row_stride(scale).value_or(0),
          .scale_block_stride = scale.strides[-1],
          .prefetch = problem.prefetch};
}

/// A thread's vectors of a row. A warp's are consecutive, so half a warp holds a block of 128 columns.
template <DType kFloat, int kPerLane>
struct RowSlice {
  using Vector = FloatVector<kFloat>;
  using Vectors = Vector[kPerLane];

  int64_t row;
  int count;  // Of the whole row.
  int first;

  __device__ explicit RowSlice(const FloatResult& y)
      : row(blockIdx.x),
        count(static_cast<int>(y.columns) / kVector),
        first(threadIdx.x / kWarpSize * kPerLane * kWarpSize + threadIdx.x % kWarpSize) {}

  __device__ int index(int i) const { return first + i * kWarpSize; }
  __device__ bool has(int i) const { return index(i) < count; }

  /// The thread's first vector in a matrix with this stride.
  __device__ const Vector* in(const void* matrix, int64_t stride) const {
    return static_cast<const Vector*>(matrix) + row * (stride >> 3) + first;
  }

  __device__ __forceinline__ void load(const Vector* from, Vectors& vectors) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      vectors[i] = {};
      // This is the last read, which should leave L2 to the codes.
      if (has(i)) load_16_in_order(vectors[i].words, from + i * kWarpSize, CacheHint::kEvictFirst);
    }
  }

  __device__ __forceinline__ void store(void* matrix, const Vectors& vectors) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (has(i)) static_cast<Vector*>(matrix)[row * count + index(i)] = vectors[i];
    }
  }
};

/// Gives every thread the CTA's total. Each instantiation has its own shared memory, and may be called once.
template <class Value, class ReduceWarp>
__device__ __forceinline__ Value reduce_cta(Value value, ReduceWarp reduce_warp) {
  __shared__ Value by_warp[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = reduce_warp(value);
  if (lane == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return reduce_warp(lane * kWarpSize < blockDim.x ? by_warp[lane] : 0);
}

/// The next two fill `y` with the thread's results, and contain the kernel's pdl_wait.
template <DType kFloat, int kPerLane>
__device__ __forceinline__ void compute(const NormParams& params, const RowSlice<kFloat, kPerLane>& slice,
                                        FloatVector<kFloat> (&y)[kPerLane]) {
  const bool weight_is_float32 = params.weight_dtype == DType::kFloat32;
  const auto weight_at = [&](int i) {
    return static_cast<const char*>(params.weight) + slice.index(i) * kVector * (weight_is_float32 ? 4 : 2);
  };
  // A layer's own weight is cold, and would queue behind the GEMMs' reads of DRAM.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (slice.has(i) && slice.row == 0) prefetch_to_l2(weight_at(i));
  }
  const auto* x = slice.in(params.x, params.x_stride);
  const auto* residual = slice.in(params.residual, params.residual_stride);
  pdl_wait();

  slice.load(x, y);
  FloatVector<kFloat> addends[kPerLane];
  if (params.residual != nullptr) slice.load(residual, addends);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (slice.has(i)) prefetch_to_l1(weight_at(i));
  }
  if (params.residual != nullptr) {
#pragma unroll
    for (int i = 0; i < kPerLane * kVector / 2; ++i) {
      const float2 a = y[i / 4].pair(i % 4);
      const float2 b = addends[i / 4].pair(i % 4);
      y[i / 4].set_pair(i % 4, a.x + b.x, a.y + b.y);
    }
    slice.store(params.residual_out, y);
  }
  float2 squares = {};
#pragma unroll
  for (int i = 0; i < kPerLane * kVector / 2; ++i) {
    const float2 sums = y[i / 4].pair(i % 4);
    squares = {fmaf(sums.x, sums.x, squares.x), fmaf(sums.y, sums.y, squares.y)};
  }
  const float total = reduce_cta(squares.x + squares.y, [](float value) { return sum_in_lanes(value); });
  const float inverse_rms = rsqrtf(total / static_cast<float>(slice.count * kVector) + params.eps);
  const auto scale = [&](int i, const auto weights) {
#pragma unroll
    for (int j = 0; j < kVector / 2; ++j) {
      const float2 sums = y[i].pair(j);
      y[i].set_pair(j, sums.x * inverse_rms * (weights.pair(j).x + params.weight_offset),
                    sums.y * inverse_rms * (weights.pair(j).y + params.weight_offset));
    }
  };
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (!slice.has(i)) break;
    weight_is_float32 ? scale(i, *reinterpret_cast<const FloatVector<DType::kFloat32>*>(weight_at(i)))
                      : scale(i, *reinterpret_cast<const FloatVector<kFloat>*>(weight_at(i)));
  }
  if (params.y.data != nullptr) slice.store(params.y.data, y);
}

template <DType kFloat, int kPerLane>
__device__ __forceinline__ void compute(const GatedParams& params, const RowSlice<kFloat, kPerLane>& slice,
                                        FloatVector<kFloat> (&y)[kPerLane]) {
  const auto* gates = slice.in(params.gate_up, params.stride);
  pdl_wait();
  FloatVector<kFloat> ups[kPerLane];
  slice.load(gates, y);
  slice.load(gates + slice.count, ups);
  with_activation(params.activation, [&](auto activate) {
#pragma unroll
    for (int i = 0; i < kPerLane * kVector / 2; ++i) {
      const float2 gate = y[i / 4].pair(i % 4);
      const float2 up = ups[i / 4].pair(i % 4);
      y[i / 4].set_pair(i % 4, activate(gate.x, up.x), activate(gate.y, up.y));
    }
  });
}

template <DType kFloat, int kPerLane>
__device__ __forceinline__ void quantize_row(const CodeArgs& args, const RowSlice<kFloat, kPerLane>& slice,
                                             const FloatVector<kFloat> (&y)[kPerLane]) {
  uint32_t amax = 0;
  if (!args.in_blocks) {
#pragma unroll
    for (const FloatVector<kFloat>& vector : y) amax = max(amax, vector.amax());
    amax = reduce_cta(amax, [](uint32_t value) { return __reduce_max_sync(kFullMask, value); });
  }
  DynamicEncoder encoder(args.type, amax);
  float* scales = args.scales + slice.row * args.scale_row_stride;
  if (!args.in_blocks && slice.first == 0) *scales = encoder.scale;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (args.in_blocks) {
      encoder = {args.type, max_in_lanes<kBlockLanes>(y[i].amax())};
      if (slice.has(i) && threadIdx.x % kBlockLanes == 0) {
        scales[slice.index(i) / kBlockLanes * args.scale_block_stride] = encoder.scale;
      }
    }
    float values[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) values[j] = j % 2 == 0 ? y[i].pair(j / 2).x : y[i].pair(j / 2).y;
    const uint64_t codes = encoder.encode(args.type, values);
    if (slice.has(i)) args.codes[slice.row * slice.count + slice.index(i)] = is_finite(encoder.scale) ? codes : 0;
  }
}

}  // namespace narrows::cuda
