// What the GPU kernels of hc_pre share: the TF32 GEMM of a tile of tokens, and the epilogue that turns its accumulators
// into coefficients.
#pragma once

#include "cuda/mma_sync.cuh"
#include "cuda/warp.cuh"
#include "kernels/residual/cuda.cuh"
#include "ops/hyper_connections/params.h"

namespace narrows::cuda {

inline constexpr int kStreams = 4;
inline constexpr int kMixes = count_mixes(kStreams);
inline constexpr int kHcTileTokens = 16;
/// A token's accumulators: one for each mix, and then eight partial sums of squares.
inline constexpr int kHcAccums = kMixes + 8;

/// A warp's accumulators for a tile of tokens. The order along K does not matter, so the four lanes 4r + q may supply
/// any columns of the tokens r and r + 8, as long as they supply the same columns of the mixes r, r + 8 and r + 16.
template <DType kType>
class TileAccum {
 public:
  using Vector = FloatVector<kType>;

  /// weights(i, half) gives four columns of mix r + 8i, in TF32.
  template <class Weights>
  __device__ __forceinline__ void add(const Vector& upper, const Vector& lower, Weights weights) {
#pragma unroll
    for (int pair = 0; pair < kVectorPairs; ++pair) {
      const float2 x[2] = {upper.pair(pair), lower.pair(pair)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        squares_[half] = {fmaf(x[half].x, x[half].x, squares_[half].x), fmaf(x[half].y, x[half].y, squares_[half].y)};
      }
#pragma unroll
      for (int i = 0; i < kMixes / 8; ++i) {
        const uint4 four = weights(i, pair / 2);
        mma(dots_[i], x, pair % 2 == 0 ? uint2{four.x, four.y} : uint2{four.z, four.w});
      }
    }
  }

  /// Stores this lane's part of the accumulators of token r + 8 · half.
  __device__ __forceinline__ void store(int half, float* acc) const {
    float2* out = reinterpret_cast<float2*>(acc) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kMixes / 8; ++i) {
      out[4 * i] = half == 0 ? float2{dots_[i].x, dots_[i].y} : float2{dots_[i].z, dots_[i].w};
    }
    out[kMixes / 2] = squares_[half];
  }

 private:
  /// 16-bit floats are TF32 values already.
  static __device__ __forceinline__ uint32_t as_tf32(float value) {
    return kType == DType::kFloat32 ? round_to_tf32(value) : float_bits(value);
  }

  static __device__ __forceinline__ void mma(float4& acc, const float2 (&x)[2], uint2 weights) {
    mma_tf32(acc, {as_tf32(x[0].x), as_tf32(x[1].x), as_tf32(x[0].y), as_tf32(x[1].y)}, weights);
  }

  float4 dots_[kMixes / 8] = {};
  float2 squares_[2] = {};
};

/// Turns a token's fully reduced accumulators into its logits. Lane i of a warp has number i of each.
class LaneLogit {
 public:
  __device__ __forceinline__ explicit LaneLogit(const HcPreParams& params)
      : scale_(params.scale[min(static_cast<int>(threadIdx.x % kWarpSize) / kStreams, 2)]),
        bias_(params.bias[min(static_cast<int>(threadIdx.x % kWarpSize), kMixes - 1)]) {}

  __device__ __forceinline__ float operator()(const HcPreParams& params, float acc) const {
    const float squares = __shfl_sync(kFullMask, sum_in_lanes<kHcAccums - kMixes>(acc), kMixes);
    return scale_ * (acc * params.norm_factor(squares)) + bias_;
  }

 private:
  float scale_;
  float bias_;
};

/// One thread runs all of Sinkhorn's iterations, since each depends on the last and shuffles would lengthen that chain.
__device__ __forceinline__ void write_comb(const HcPreParams& params, int64_t token, const float* logits) {
  float entries[kStreams * kStreams];
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i) entries[i] = logits[i];
  params.sinkhorn({entries, kStreams});
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i) params.comb[token * kStreams * kStreams + i] = entries[i];
}

}  // namespace narrows::cuda
