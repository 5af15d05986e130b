// The first kernel of the two-kernel hc_pre: a split-K GEMM of the residual with the weight, for four residual streams.
//
// A CTA keeps one K partition of the weight in shared memory, and each of its warps runs through that partition for one
// tile of tokens after another. The residual goes from global memory straight into mma.sync's operand registers: lane
// 4r + q holds vector q of a K step, for the tokens r and r + 8 and all four streams. The collapse with `pre_mix` needs
// the same layout, so it is fused here.
#pragma once

#include "core/fast_divmod.h"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/registers.cuh"
#include "cuda/warp.cuh"
#include "ops/hyper_connections/cuda/accumulator.cuh"

namespace narrows::cuda {

struct GemmArgs {
  static constexpr int kThreads = 256;
  static constexpr int kCtaTokens = kThreads / kWarpSize * kHcTileTokens;
  static constexpr int kStepVectors = 4;
  /// The float4s of a K step's weights, laid out as [block of 8 mixes][stream][half of a vector][lane].
  static constexpr int kStepWeights = kStreams * (kMixes / 8) * 2 * kWarpSize;

  HcPreParams params;
  int partition_steps;
  FastDivmod split_k;
  /// The CTAs that divide the tokens of one K partition.
  int m_splits;
  /// The partial accumulators, [T, split_k, kHcAccums].
  float* acc;
};

/// A CTA's part of K. For each K step, a thread loads one float4 of weights for each block of 8 mixes.
struct KPartition {
  static_assert(GemmArgs::kStepWeights == kMixes / 8 * GemmArgs::kThreads);

  const GemmArgs& args;
  int index;

  /// This lane's vector of a row. It may lie past the end.
  __device__ __forceinline__ int vector(int step) const {
    return (index * args.partition_steps + step) * GemmArgs::kStepVectors + threadIdx.x % GemmArgs::kStepVectors;
  }

  /// The ith float4 that this thread loads for a step. Past a row's end the residual is zero, so any weight will do.
  __device__ __forceinline__ const float4* weight_vector(int step, int i) const {
    const HcPreParams& params = args.params;
    const int warp = threadIdx.x / kWarpSize;
    const int column = min(vector(step) * kVector + warp % 2 * 4, params.shape.width - 4);
    const auto* row = reinterpret_cast<const float*>(params.weight.row(8 * i + threadIdx.x % kWarpSize / 4));
    return reinterpret_cast<const float4*>(row + warp / 2 * params.shape.width + column);
  }

  __device__ __forceinline__ void prefetch_weights() const {
    for (int step = 0; step < args.partition_steps; ++step) {
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) prefetch_to_l2(weight_vector(step, i));
    }
  }

  __device__ __forceinline__ void load_weights(uint4* weights) const {
    for (int step = 0; step < args.partition_steps; ++step) {
      float4 vectors[kMixes / 8];
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) vectors[i] = __ldcg(weight_vector(step, i));
      uint4* to = weights + step * GemmArgs::kStepWeights + threadIdx.x;
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) to[i * GemmArgs::kThreads] = round_to_tf32(vectors[i]);
    }
  }
};

/// One thread's part of a tile of tokens. Index 0 of an array is token r, and index 1 is token r + 8.
template <DType kType>
class TokenTile {
 public:
  __device__ __forceinline__ TokenTile(const HcPreParams& params, int64_t first_token)
      : params_(params), token_(first_token + threadIdx.x % kWarpSize / 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool collapses = params.pre_mix != nullptr && exists(half);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) factors_[half][i] = collapses ? params.pre_mix[token(half) * kStreams + i] : 0;
    }
  }

  using Step = FloatVector<kType>[2][kStreams];

  __device__ __forceinline__ void load_step(Step& x, int vector) const {
    const bool inside = vector * kVector < params_.shape.width;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint8_t* from = params_.residual.row(token(half)) + vector * sizeof(x[0][0]);
      make_opaque_movable(from);  // Otherwise the compiler keeps an address for each stream, and spills.
#pragma unroll
      for (int i = 0; i < kStreams; ++i, from += params_.residual.stream_stride) {
        x[half][i] = load_vector_once<kType, L1Policy::kAllocate>(from, 0, inside && exists(half));
      }
    }
  }

  __device__ __forceinline__ void add_step(const Step& x, int vector, const uint4* weights) {
    const bool inside = vector * kVector < params_.shape.width;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      acc_.add(x[0][stream], x[1][stream],
               [&](int i, int half) { return weights[i * GemmArgs::kThreads + (2 * stream + half) * kWarpSize]; });
    }
    if (params_.pre_mix == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto hidden = weighted_sum(x[half], factors_[half]);
      if (inside && exists(half)) vector_at<kType>(params_.hidden.row(token(half)), vector) = hidden;
    }
  }

  __device__ __forceinline__ void write_acc(const GemmArgs& args, int partition) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (exists(half)) acc_.store(half, args.acc + (token(half) * args.split_k.value() + partition) * kHcAccums);
    }
  }

 private:
  __device__ __forceinline__ int64_t token(int half) const { return token_ + 8 * half; }
  __device__ __forceinline__ bool exists(int half) const { return token(half) < params_.shape.tokens; }

  const HcPreParams& params_;
  int64_t token_;
  float factors_[2][kStreams];
  TileAccum<kType> acc_;
};

template <DType kType>
__global__ void __launch_bounds__(GemmArgs::kThreads, 2) hc_gemm_kernel(const __grid_constant__ GemmArgs args) {
  extern __shared__ uint4 weights[];
  const HcPreParams& params = args.params;
  const int m_split = args.split_k.divide(blockIdx.x);
  const KPartition partition{args, static_cast<int>(blockIdx.x) - m_split * args.split_k.value()};
  pdl_launch_dependents();
  if (m_split == 0) partition.prefetch_weights();
  pdl_wait();
  partition.load_weights(weights);
  __syncthreads();

  const int lane = threadIdx.x % kWarpSize;
  const int stride = args.m_splits * (GemmArgs::kThreads / kWarpSize);
  int index = threadIdx.x / kWarpSize * args.m_splits + m_split;
  for (; int64_t{index} * kHcTileTokens < params.shape.tokens; index += stride) {
    TokenTile<kType> tile(params, int64_t{index} * kHcTileTokens);
#pragma unroll 1
    for (int step = 0; step < args.partition_steps; ++step) {
      typename TokenTile<kType>::Step x;
      tile.load_step(x, partition.vector(step));
      tile.add_step(x, partition.vector(step), weights + step * GemmArgs::kStepWeights + lane);
    }
    tile.write_acc(args, partition.index);
  }
}

}  // namespace narrows::cuda
