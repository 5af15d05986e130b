// mma.sync, the warp-level MMA that every supported architecture has.
#pragma once

#include <cstdint>

namespace narrows::cuda {

/// Rounds to nearest, with ties away from zero.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ uint4 round_to_tf32(const float4& values) {
  return {round_to_tf32(values.x), round_to_tf32(values.y), round_to_tf32(values.z), round_to_tf32(values.w)};
}

/// m16n8k8: acc += A · Bᵀ. Lane 4r + q holds A at (r, q), (r + 8, q), (r, q + 4) and (r + 8, q + 4), and B at (r, q)
/// and (r, q + 4). cuda/accumulator_layout.h gives the layout of `acc`.
__device__ __forceinline__ void mma_tf32(float4& acc, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(acc.x), "+f"(acc.y), "+f"(acc.z), "+f"(acc.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

}  // namespace narrows::cuda
