// What the kernels of hc_pre share: a token's sums over some columns, taken on the TF32 tensor cores, and their way to
// its coefficients.
#pragma once

#include "cuda/warp.cuh"
#include "kernels/residual/sm90.cuh"
#include "ops/hyper_connections/params.h"

namespace narrows::sm90 {

inline constexpr int kStreams = 4;
inline constexpr int kMixes = count_mixes(kStreams);
inline constexpr int kTileTokens = 16;
/// A token's products, and then eight parts of its sum of squares.
inline constexpr int kSums = kMixes + 8;

__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ uint4 round_to_tf32(const float4& values) {
  return {round_to_tf32(values.x), round_to_tf32(values.y), round_to_tf32(values.z), round_to_tf32(values.w)};
}

/// A warp's sums for a tile of tokens. The order of a product's terms is free, so the four lanes 4r + q may bring any
/// columns of the tokens r and r + 8, along with the same columns of the mixes r, r + 8 and r + 16.
template <DType kType>
class TileSums {
 public:
  using Vector = cuda::FloatVector<kType>;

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
        multiply(products_[i], x, pair % 2 == 0 ? uint2{four.x, four.y} : uint2{four.z, four.w});
      }
    }
  }

  /// This lane's part of the kSums of token r + 8 · half.
  __device__ __forceinline__ void store(int half, float* sums) const {
    float2* out = reinterpret_cast<float2*>(sums) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kMixes / 8; ++i) {
      out[4 * i] = half == 0 ? float2{products_[i].x, products_[i].y} : float2{products_[i].z, products_[i].w};
    }
    out[kMixes / 2] = squares_[half];
  }

 private:
  /// 16-bit floats are TF32 values already.
  static __device__ __forceinline__ uint32_t as_tf32(float value) {
    return kType == DType::kFloat32 ? round_to_tf32(value) : float_bits(value);
  }

  static __device__ __forceinline__ void multiply(float4& sums, const float2 (&x)[2], uint2 weights) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(as_tf32(x[0].x)), "r"(as_tf32(x[1].x)), "r"(as_tf32(x[0].y)), "r"(as_tf32(x[1].y)), "r"(weights.x),
          "r"(weights.y));
  }

  float4 products_[kMixes / 8] = {};
  float2 squares_[2] = {};
};

/// Turns a token's whole sums into its logits. Lane i of a warp has number i of each.
class LaneLogit {
 public:
  __device__ __forceinline__ explicit LaneLogit(const HcPreParams& params)
      : scale_(params.scale[min(static_cast<int>(threadIdx.x % cuda::kWarpSize) / kStreams, 2)]),
        bias_(params.bias[min(static_cast<int>(threadIdx.x % cuda::kWarpSize), kMixes - 1)]) {}

  __device__ __forceinline__ float operator()(const HcPreParams& params, float sum) const {
    const float squares = __shfl_sync(cuda::kFullMask, sum_of_lanes<kSums - kMixes>(sum), kMixes);
    return scale_ * (sum * params.norm_factor(squares)) + bias_;
  }

 private:
  float scale_;
  float bias_;
};

/// One thread runs all of Sinkhorn's steps, since each waits for the last and shuffles would lengthen that chain.
__device__ __forceinline__ void write_comb(const HcPreParams& params, int64_t token, const float* logits) {
  float entries[kStreams * kStreams];
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i) entries[i] = logits[i];
  params.sinkhorn({entries, kStreams});
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i) params.comb[token * kStreams * kStreams + i] = entries[i];
}

}  // namespace narrows::sm90
