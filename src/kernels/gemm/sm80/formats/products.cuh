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

  static __device__ __forceinline__ void mma(int32_t* acc, const uint32_t* a, const uint32_t* b) {
    cuda::mma_m16n8k32(acc, a, b);
  }
};

template <DType kType, int kExponent = 0>
struct F16Products {
  using Accum = float;
  using Partial = float;
  static constexpr bool kPromotes = false;
  static constexpr int kOutputExponent = kExponent;

  static __device__ __forceinline__ void mma(float* acc, const uint32_t* a, const uint32_t* b) {
    cuda::mma_m16n8k16<kType>(acc, a, b);
  }
};

/// FP8 tensor cores need a promotion in each K block, and widened products lose no bits. A tile with no registers for
/// a partial accumulator widens them on any GPU.
template <KernelConfig kConfig, bool kWeightsMayBeNan, int kExponent = 0>
struct Fp8Products {
  using Accum = float;
  using Partial = float;
  static constexpr bool kPromotes = cuda::kHasFp8MmaSync && kConfig.has_spare_registers();
  static constexpr float kPartialStart = 0;
  static constexpr int kOutputExponent = kExponent + std::countr_zero(static_cast<uint32_t>(cuda::kE4M3ProductScale));

  static __device__ __forceinline__ void mma(float* acc, const uint32_t* a, const uint32_t* b) {
    cuda::mma_m16n8k32<kWeightsMayBeNan, !kPromotes>(acc, a, b);
  }

  static __device__ __forceinline__ auto promotion(int quarter) {
    return [quarter](const float* partial, float* acc) {
      if (quarter + 1 < kRowSteps) return;
#pragma unroll
      for (int i = 0; i < kConfig.accumulators(); ++i) acc[i] += partial[i];
    };
  }
};

}  // namespace narrows::gemm::sm80
