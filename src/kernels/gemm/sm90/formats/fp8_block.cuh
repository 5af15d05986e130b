// FP8 with block scales: each K block's promotion multiplies by the token's scale and by the weight block's.
#pragma once

#include "cuda/registers.cuh"
#include "kernels/gemm/sm90/formats/fp8.cuh"

namespace narrows::gemm::sm90 {

/// With A and B swapped, a thread has two channels of one weight block, and two of every eight tokens.
template <KernelConfig kConfig>
class SwappedBlockPromotion {
 public:
  __device__ __forceinline__ SwappedBlockPromotion(const Cta<kConfig>& cta, const Tile& tile)
      : cta_(cta), tile_(tile) {}

  __device__ __forceinline__ void prepare(int k_block, const float* scales) {
    k_block_ = k_block;
    const float weight_scale = scales[cta_.stage_tokens()];
#pragma unroll
    for (int i = 0; i < kRegisters / 4; ++i) {
      const float2 pair = reinterpret_cast<const float2*>(scales)[4 * i + cta_.acc_column() / 2];
      scales_[2 * i] = pair.x * weight_scale, scales_[2 * i + 1] = pair.y * weight_scale;
    }
    cuda::fence_operand(scales_);
  }

  template <int kCount>
  __device__ __forceinline__ void promote(int first, float (&partial_acc)[kCount], float* acc) {
    if (cta_.params().b.has_block_scales_by_row()) {
      const auto scale = [&](int half) {
        const int row = smaller(tile_.channel + cta_.acc_row() + 8 * half, static_cast<int>(cta_.params().n) - 1);
        return cta_.matrix(tile_).scale_at(row, k_block_);
      };
      const float row_scales[2] = {scale(0), scale(1)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) partial_acc[i] *= row_scales[i / 2 % 2];
    }
#pragma unroll
    for (int i = first; i < first + kCount; ++i) {
      acc[i] = fmaf(partial_acc[i - first], scales_[i / 4 * 2 + i % 2], acc[i]);
    }
  }

 private:
  static constexpr int kRegisters = kConfig.block_n / 2;

  const Cta<kConfig>& cta_;
  const Tile& tile_;
  int k_block_;
  float scales_[kRegisters / 2];
};

/// Unswapped, a thread has two tokens, and two of every eight channels.
template <KernelConfig kConfig>
class BlockPromotion {
 public:
  __device__ __forceinline__ BlockPromotion(const Cta<kConfig>& cta, const Tile&) : cta_(cta) {}

  __device__ __forceinline__ void prepare(int, const float* scales) {
#pragma unroll
    for (int i = 0; i < 2 * kWeightScales; ++i)
      scales_[i] = scales[cta_.acc_row() + i % 2 * 8] * scales[kBlockM + i / 2];
    cuda::fence_operand(scales_);
  }

  template <int kCount>
  __device__ __forceinline__ void promote(int first, const float (&partial_acc)[kCount], float* acc) {
#pragma unroll
    for (int i = first; i < first + kCount; ++i) {
      acc[i] = fmaf(partial_acc[i - first], scales_[i / (kConfig.channels_per_scale() / 2) * 2 + i / 2 % 2], acc[i]);
    }
  }

 private:
  static constexpr int kWeightScales = kConfig.channels() / kConfig.channels_per_scale();

  const Cta<kConfig>& cta_;
  float scales_[2 * kWeightScales];
};

template <KernelConfig kConfig>
requires(kConfig.format == WeightFormat::kFp8Block) struct Mainloop<kConfig>
    : PromotingMainloop<kConfig,
                        std::conditional_t<kConfig.swap_ab, SwappedBlockPromotion<kConfig>, BlockPromotion<kConfig>>> {
};

}  // namespace narrows::gemm::sm90
