// A softmax-weighted average of four neighbouring columns, which one GPU thread builds up.
#pragma once

#include <cfloat>

#include "cuda/convert.cuh"
#include "kernels/norm_rope_store/piece.cuh"

namespace narrows::sm90 {

inline constexpr int kQuad = 4;
using Quad = Values<kQuad>;

/// Four floats as they lie in memory. Only `widen` waits for their load, so a thread can have many in flight.
struct PendingQuad {
  uint4 words = {};

  __device__ __forceinline__ void load(const void* row, DType dtype, int column) {
    __builtin_assume(__isGlobal(row));
    if (dtype == DType::kFloat32) {
      words = *reinterpret_cast<const uint4*>(static_cast<const float*>(row) + column);
    } else {
      const uint2 pairs = *reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(row) + column);
      words.x = pairs.x, words.y = pairs.y;
    }
  }

  __device__ __forceinline__ Quad widen(DType dtype) const {
    if (dtype == DType::kFloat32) return bits_as<Quad>(words);
    return dtype == DType::kBFloat16 ? unpack<DType::kBFloat16>() : unpack<DType::kFloat16>();
  }

  template <DType kType>
  __device__ __forceinline__ Quad unpack() const {
    Quad quad;
    quad.set_pair(0, cuda::unpack_pair<kType>(words.x));
    quad.set_pair(1, cuda::unpack_pair<kType>(words.y));
    return quad;
  }
};

/// Over some members, relative to their largest logit. That starts finite, so that a logit of -inf has the weight 0.
class alignas(16) PartialAverage {
 public:
  static __device__ __forceinline__ PartialAverage empty() {
    PartialAverage average = {};
#pragma unroll
    for (float& top : average.tops_) top = -FLT_MAX;
    return average;
  }

  template <int kCount>
  __device__ __forceinline__ void add(const Quad (&logits)[kCount], const Quad (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      float top = logits[0].at[i];
#pragma unroll
      for (const Quad& member : logits) top = fmaxf(top, member.at[i]);
      raise(i, top);
#pragma unroll
      for (int member = 0; member < kCount; ++member) add(i, logits[member].at[i], 1, values[member].at[i]);
    }
  }

  __device__ __forceinline__ void add(const PartialAverage other) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      raise(i, other.tops_[i]);
      add(i, other.tops_[i], other.weights_[i], other.sums_[i]);
    }
  }

  __device__ __forceinline__ Quad result() const {
    Quad averages;
    averages.update([&](float, int i) { return __fdividef(sums_[i], weights_[i]); });
    return averages;
  }

 private:
  static __device__ __forceinline__ float exponential(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504F));
    return power;
  }

  __device__ __forceinline__ void raise(int i, float logit) {
    const float top = fmaxf(tops_[i], logit);
    const float shrink = exponential(tops_[i] - top);
    tops_[i] = top;
    weights_[i] *= shrink;
    sums_[i] *= shrink;
  }

  __device__ __forceinline__ void add(int i, float logit, float weight, float sum) {
    const float share = exponential(logit - tops_[i]);
    weights_[i] = fmaf(share, weight, weights_[i]);
    sums_[i] = fmaf(share, sum, sums_[i]);
  }

  float tops_[kQuad];
  float weights_[kQuad];
  float sums_[kQuad];
};

}  // namespace narrows::sm90
