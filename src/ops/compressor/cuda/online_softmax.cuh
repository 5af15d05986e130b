// An online softmax for each of four consecutive columns, in one thread's registers.
#pragma once

#include <cfloat>

#include "cuda/convert.cuh"
#include "cuda/math.cuh"
#include "kernels/norm_rope_store/cuda/fragment.cuh"

namespace narrows::cuda {

inline constexpr int kVec4 = 4;
using Vec4 = FloatArray<kVec4>;

/// Four floats in their memory format. Only `to_float` waits for the load, so a thread can keep many in flight.
struct RawVec4 {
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

  __device__ __forceinline__ Vec4 to_float(DType dtype) const {
    if (dtype == DType::kFloat32) return bits_as<Vec4>(words);
    return dtype == DType::kBFloat16 ? unpack<DType::kBFloat16>() : unpack<DType::kFloat16>();
  }

  template <DType kType>
  __device__ __forceinline__ Vec4 unpack() const {
    Vec4 vector;
    vector.set_pair(0, unpack_pair<kType>(words.x));
    vector.set_pair(1, unpack_pair<kType>(words.y));
    return vector;
  }
};

__device__ __forceinline__ void store_vec4(const Vec4& vector, void* to, DType dtype) {
  if (dtype == DType::kFloat32) {
    *static_cast<float4*>(to) = bits_as<float4>(vector);
  } else {
    *static_cast<uint2*>(to) = {pack_pair(dtype, vector.at[0], vector.at[1]),
                                pack_pair(dtype, vector.at[2], vector.at[3])};
  }
}

/// A softmax-weighted average over the members added so far. The running maximum starts finite, so that a logit of -inf
/// gets the probability 0.
class alignas(16) OnlineSoftmax {
 public:
  static __device__ __forceinline__ OnlineSoftmax empty() {
    OnlineSoftmax softmax = {};
#pragma unroll
    for (float& max_logit : softmax.max_logits_) max_logit = -FLT_MAX;
    return softmax;
  }

  template <int kCount>
  __device__ __forceinline__ void add(const Vec4 (&logits)[kCount], const Vec4 (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kVec4; ++i) {
      float max_logit = logits[0].at[i];
#pragma unroll
      for (const Vec4& member : logits) max_logit = fmaxf(max_logit, member.at[i]);
      rescale(i, max_logit);
#pragma unroll
      for (int member = 0; member < kCount; ++member) add(i, logits[member].at[i], 1, values[member].at[i]);
    }
  }

  __device__ __forceinline__ void add(const OnlineSoftmax other) {
#pragma unroll
    for (int i = 0; i < kVec4; ++i) {
      rescale(i, other.max_logits_[i]);
      add(i, other.max_logits_[i], other.denominators_[i], other.acc_[i]);
    }
  }

  __device__ __forceinline__ Vec4 result() const {
    Vec4 averages;
    averages.update([&](float, int i) { return __fdividef(acc_[i], denominators_[i]); });
    return averages;
  }

 private:
  static __device__ __forceinline__ float exponential(float x) { return fast_exp2(x * kLog2E); }

  __device__ __forceinline__ void rescale(int i, float logit) {
    const float max_logit = fmaxf(max_logits_[i], logit);
    const float correction = exponential(max_logits_[i] - max_logit);
    max_logits_[i] = max_logit;
    denominators_[i] *= correction;
    acc_[i] *= correction;
  }

  __device__ __forceinline__ void add(int i, float logit, float denominator, float acc) {
    const float prob = exponential(logit - max_logits_[i]);
    denominators_[i] = fmaf(prob, denominator, denominators_[i]);
    acc_[i] = fmaf(prob, acc, acc_[i]);
  }

  float max_logits_[kVec4];
  float denominators_[kVec4];
  float acc_[kVec4];
};

}  // namespace narrows::cuda
