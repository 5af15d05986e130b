// The MMA and the accumulators for each type of activations, as bases of Weights.
#pragma once

#include <bit>

#include "kernels/gemm/sm80/mainloop.cuh"

namespace narrows::gemm::sm80 {

struct Int8Products {
  using Accum = int32_t;
  using Partial = int32_t;
  static constexpr bool kPromotes = false;
  static constexpr int kOutputExponent = 0;

  static __device__ __forceinline__ void mma(int32_t* sums, const uint32_t* a, const uint32_t* b) {
    cuda::mma_m16n8k32(sums, a, b);
  }
};

template <DType kType, int kExponent = 0>
struct F16Products {
  using Accum = float;
  using Partial = float;
  static constexpr bool kPromotes = false;
  static constexpr int kOutputExponent = kExponent;

  static __device__ __forceinline__ void mma(float* sums, const uint32_t* a, const uint32_t* b) {
    cuda::mma_m16n8k16<kType>(sums, a, b);
  }
};

/// Promotes once in each K block, unless the products are widened ones that lose no bits.
template <bool kWeightsMayBeNan, int kExponent = 0>
struct Fp8Products {
  using Accum = float;
  using Partial = float;
  static constexpr bool kPromotes = cuda::kHasFp8MmaSync;
  static constexpr float kPartialStart = 0;
  static constexpr int kOutputExponent = kExponent + std::countr_zero(static_cast<uint32_t>(cuda::kE4M3ProductScale));

  static __device__ __forceinline__ void mma(float* sums, const uint32_t* a, const uint32_t* b) {
    cuda::mma_m16n8k32<kWeightsMayBeNan>(sums, a, b);
  }

  template <int kCount>
  static __device__ __forceinline__ void promote(int quarter, const float (&partial)[kCount], float (&acc)[kCount]) {
    if (quarter + 1 < kRowSteps) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] += partial[i];
  }
};

}  // namespace narrows::gemm::sm80
