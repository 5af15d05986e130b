// The activation of gated experts.
#pragma once

namespace narrows::cuda {

/// silu(min(gate, limit)) · clamp(up, -limit, limit), in eight instructions. Keeps NaN.
__device__ __forceinline__ float swiglu(float gate, float up, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
  float power;
  float sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return gate * sigmoid * up;
}

}  // namespace narrows::cuda
