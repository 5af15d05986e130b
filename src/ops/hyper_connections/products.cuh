// The first of two kernels of hc_pre: the weight's products with four streams.
//
// A block keeps a slice of the weight's columns in shared memory, and each of its warps walks through that slice for
// one tile of tokens after another. The residual goes from memory straight into the tensor cores' operand registers:
// lane 4r + q holds vector q of a step, for the tokens r and r + 8 and all four streams. That is also what the collapse
// with `pre_mix` needs.
#pragma once

#include "core/fast_divmod.h"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/hyper_connections/sums.cuh"

namespace narrows::sm90 {

struct ProductsWork {
  static constexpr int kThreads = 256;
  static constexpr int kBlockTokens = kThreads / cuda::kWarpSize * kTileTokens;
  static constexpr int kStepVectors = 4;
  /// A step's weights are [eight mixes][stream][half of a vector][lane], four floats each.
  static constexpr int kStepPieces = kStreams * (kMixes / 8) * 2 * cuda::kWarpSize;

  HcPreParams params;
  int slice_steps;
  FastDivmod slices;
  /// The blocks that share a slice.
  int groups;
  /// [T, slices, kSums].
  float* sums;
};

/// A block's columns. Of each step's weights, a thread fetches a piece for each eight mixes.
struct WeightSlice {
  static_assert(ProductsWork::kStepPieces == kMixes / 8 * ProductsWork::kThreads);

  const ProductsWork& work;
  int index;

  /// This lane's vector of a row. It may lie past the end.
  __device__ __forceinline__ int vector(int step) const {
    return (index * work.slice_steps + step) * ProductsWork::kStepVectors + threadIdx.x % ProductsWork::kStepVectors;
  }

  /// Piece i of those that this thread fetches for a step. Past a row's end the residual is zero, so any weight will
  /// do.
  __device__ __forceinline__ const float4* piece(int step, int i) const {
    const HcPreParams& params = work.params;
    const int warp = threadIdx.x / cuda::kWarpSize;
    const int column = min(vector(step) * cuda::kVector + warp % 2 * 4, params.shape.width - 4);
    const auto* row = reinterpret_cast<const float*>(params.weight.row(8 * i + threadIdx.x % cuda::kWarpSize / 4));
    return reinterpret_cast<const float4*>(row + warp / 2 * params.shape.width + column);
  }

  __device__ __forceinline__ void prefetch_weights() const {
    for (int step = 0; step < work.slice_steps; ++step) {
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) cuda::prefetch_to_l2(piece(step, i));
    }
  }

  __device__ __forceinline__ void load_weights(uint4* weights) const {
    for (int step = 0; step < work.slice_steps; ++step) {
      float4 pieces[kMixes / 8];
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) pieces[i] = __ldcg(piece(step, i));
      uint4* to = weights + step * ProductsWork::kStepPieces + threadIdx.x;
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) to[i * ProductsWork::kThreads] = round_to_tf32(pieces[i]);
    }
  }
};

/// One thread's part of a tile of tokens. Index 0 of an array is token r, and index 1 is token r + 8.
template <DType kType>
class TokenTile {
 public:
  __device__ __forceinline__ TokenTile(const HcPreParams& params, int64_t first_token)
      : params_(params), token_(first_token + threadIdx.x % cuda::kWarpSize / 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool collapses = params.pre_mix != nullptr && exists(half);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) factors_[half][i] = collapses ? params.pre_mix[token(half) * kStreams + i] : 0;
    }
  }

  using Step = cuda::FloatVector<kType>[2][kStreams];

  __device__ __forceinline__ void load_step(Step& x, int vector) const {
    const bool inside = vector * cuda::kVector < params_.shape.width;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint8_t* from = params_.residual.row(token(half)) + vector * sizeof(x[0][0]);
      asm("" : "+l"(from));  // Or the compiler keeps an address for each stream, and spills.
#pragma unroll
      for (int i = 0; i < kStreams; ++i, from += params_.residual.stream_stride) {
        x[half][i] = stream_vector<kType, Neighbours::kLater>(from, 0, inside && exists(half));
      }
    }
  }

  __device__ __forceinline__ void add_step(const Step& x, int vector, const uint4* weights) {
    const bool inside = vector * cuda::kVector < params_.shape.width;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      sums_.add(x[0][stream], x[1][stream], [&](int i, int half) {
        return weights[i * ProductsWork::kThreads + (2 * stream + half) * cuda::kWarpSize];
      });
    }
    if (params_.pre_mix == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto hidden = weighted_sum(x[half], factors_[half]);
      if (inside && exists(half)) vector_at<kType>(params_.hidden.row(token(half)), vector) = hidden;
    }
  }

  __device__ __forceinline__ void write_sums(const ProductsWork& work, int slice) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (exists(half)) sums_.store(half, work.sums + (token(half) * work.slices.value() + slice) * kSums);
    }
  }

 private:
  __device__ __forceinline__ int64_t token(int half) const { return token_ + 8 * half; }
  __device__ __forceinline__ bool exists(int half) const { return token(half) < params_.shape.tokens; }

  const HcPreParams& params_;
  int64_t token_;
  float factors_[2][kStreams];
  TileSums<kType> sums_;
};

template <DType kType>
__global__ void __launch_bounds__(ProductsWork::kThreads, 2)
    products_kernel(const __grid_constant__ ProductsWork work) {
  extern __shared__ uint4 weights[];
  const HcPreParams& params = work.params;
  const int group = work.slices.divide(blockIdx.x);
  const WeightSlice slice{work, static_cast<int>(blockIdx.x) - group * work.slices.value()};
  cuda::pdl_launch_dependents();
  if (group == 0) slice.prefetch_weights();
  cuda::pdl_wait();
  slice.load_weights(weights);
  __syncthreads();

  const int lane = threadIdx.x % cuda::kWarpSize;
  const int stride = work.groups * ProductsWork::kBlockTokens;
  int64_t first = (threadIdx.x / cuda::kWarpSize * work.groups + group) * kTileTokens;
  for (; first < params.shape.tokens; first += stride) {
    TokenTile<kType> tile(params, first);
#pragma unroll 1
    for (int step = 0; step < work.slice_steps; ++step) {
      typename TokenTile<kType>::Step x;
      tile.load_step(x, slice.vector(step));
      tile.add_step(x, slice.vector(step), weights + step * ProductsWork::kStepPieces + lane);
    }
    tile.write_sums(work, slice.index);
  }
}

}  // namespace narrows::sm90
