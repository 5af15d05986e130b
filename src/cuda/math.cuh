// Single float instructions that C++ cannot express, and the SwiGLU made of them.
#pragma once

#include "cuda/arch.cuh"

namespace narrows::cuda {

inline constexpr float kLog2E = 1.44269504F;

/// Approximate, and flushes denormals to zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Within one ulp, and flushes denormals to zero.
__device__ __forceinline__ float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Unlike fmaxf and fminf, these propagate NaN.
__device__ __forceinline__ float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// max(value, 0). Propagates NaN.
__device__ __forceinline__ float relu_nan(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
  return result;
}

/// clamp(a · b, 0, 1), where NaN gives 0. Denormals are kept.
__device__ __forceinline__ float multiply_saturate(float a, float b) {
  float result;
  asm("mul.rn.sat.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// clamp(value, -limit, limit) for a positive limit. Propagates NaN.
__device__ __forceinline__ float clamp_magnitude(float value, float limit) {
  if constexpr (kArch >= 86) {
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
  } else {
    return max_nan(min_nan(value, limit), -limit);
  }
}

/// silu(min(gate, limit)) · clamp(up, -limit, limit), in eight instructions. Propagates NaN.
__device__ __forceinline__ float swiglu(float gate, float up, float limit) {
  gate = min_nan(gate, limit);
  up = clamp_magnitude(up, limit);
  const float sigmoid = fast_reciprocal(1 + fast_exp2(gate * -kLog2E));
  return gate * sigmoid * up;
}

}  // namespace narrows::cuda
