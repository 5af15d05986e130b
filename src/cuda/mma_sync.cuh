// mma.sync, the warp-level MMA that every supported architecture has.
#pragma once

#include <cstdint>

#include "cuda/convert.cuh"
#include "narrows/tensor.h"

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

/// acc[0..3] += a[0..3] · b[0..1], for 16-bit floats.
template <DType kType>
__device__ __forceinline__ void mma_m16n8k16(float* acc, const uint32_t* a, const uint32_t* b) {
#define NARROWS_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == DType::kBFloat16) {
    NARROWS_MMA("bf16");
  } else {
    NARROWS_MMA("f16");
  }
#undef NARROWS_MMA
}

/// The same for int8. A register holds four columns: lane 4r + q has those from 4q on, and in a[2], a[3] and b[1] those
/// from 16 + 4q on.
__device__ __forceinline__ void mma_m16n8k32(int32_t* acc, const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// On Hopper, ptxas would emulate it in float16, with more instructions than we need. That PTX also serves later GPUs.
inline constexpr bool kHasFp8MmaSync = kHasFp8 && kArch != 90;

/// What the float result of mma_m16n8k32 must be multiplied by.
inline constexpr float kE4M3ProductScale = kHasFp8 ? 1.0F : 0x1p16F;

/// Two of a word's four E4M3 codes, for the float16 MMA number `half`. Which two does not matter, if both operands
/// agree.
template <bool kKeepNan>
__device__ __forceinline__ uint32_t widen_e4m3_operand(uint32_t word, int half) {
  if constexpr (kHasFp8) {
    return e4m3_pair_as_float16(half == 0 ? split_word(word).x : split_word(word).y);
  } else {
    return tiny_e4m3_pair<kKeepNan>(word << 8 * half);
  }
}

/// The same for E4M3. FP8 tensor cores keep only about 14 bits of an accumulator, which does for a sum of 128 products.
/// Without them, or with kWidens, the codes are widened to float16, which the compiler does once for an operand that
/// several calls share.
template <bool kKeepNanInA = true, bool kWidens = false>
__device__ __forceinline__ void mma_m16n8k32(float* acc, const uint32_t* a, const uint32_t* b) {
  if constexpr (kHasFp8MmaSync && !kWidens) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t wide_a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) wide_a[i] = widen_e4m3_operand<kKeepNanInA>(a[i], half);
      const uint32_t wide_b[2] = {widen_e4m3_operand<true>(b[0], half), widen_e4m3_operand<true>(b[1], half)};
      mma_m16n8k16<DType::kFloat16>(acc, wide_a, wide_b);
    }
  }
}

/// Loads four 8 × 8 matrices of 16-bit elements. Lane 8i + r gives the shared address of row r of matrix i.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&matrices)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

/// The same, with each matrix transposed.
__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&matrices)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)  // Of a row as it is stored.
               : "memory");
}

}  // namespace narrows::cuda
