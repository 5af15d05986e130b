// FP8 with a scale for each slice of a token, and for each slice of a block of rows.
#pragma once

#include "cuda/registers.cuh"
#include "kernels/gemm/sm90/fp8.cuh"

namespace narrows::sm90 {

/// With the weights on the left, a thread has two rows of one block, and a pair of tokens from every eight.
template <Variant kVariant>
class WeightsLeftFold {
 public:
  __device__ __forceinline__ WeightsLeftFold(const Block<kVariant>& block, const Tile& tile)
      : block_(block), tile_(tile) {}

  __device__ __forceinline__ void prepare(int slice, const float* scales) {
    slice_ = slice;
    const float block_scale = scales[block_.stage_tokens()];
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      const float2 pair = reinterpret_cast<const float2*>(scales)[4 * i + block_.own_right() / 2];
      scales_[2 * i] = pair.x * block_scale, scales_[2 * i + 1] = pair.y * block_scale;
    }
    cuda::fence_operand(scales_);
  }

  template <int kCount>
  __device__ __forceinline__ void fold(int first, float (&partial)[kCount], float* sums) {
    if (block_.params().b.has_block_scales_by_row()) {
      const auto scale = [&](int half) {
        const int row = smaller(tile_.row + block_.own_left() + 8 * half, static_cast<int>(block_.params().n) - 1);
        return block_.matrix(tile_).scale_at(row, slice_);
      };
      const float own_scales[2] = {scale(0), scale(1)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) partial[i] *= own_scales[i / 2 % 2];
    }
#pragma unroll
    for (int i = first; i < first + kCount; ++i)
      sums[i] = fmaf(partial[i - first], scales_[i / 4 * 2 + i % 2], sums[i]);
  }

 private:
  static constexpr int kSums = kVariant.width / 2;

  const Block<kVariant>& block_;
  const Tile& tile_;
  int slice_;
  float scales_[kSums / 2];
};

/// With the tokens on the left, a thread has two of them, and a pair of rows from every eight.
template <Variant kVariant>
class TokensLeftFold {
 public:
  __device__ __forceinline__ TokensLeftFold(const Block<kVariant>& block, const Tile&) : block_(block) {}

  __device__ __forceinline__ void prepare(int, const float* scales) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) scales_[i] = scales[block_.own_left() + i % 2 * 8] * scales[kLeftLines + i / 2];
    cuda::fence_operand(scales_);
  }

  template <int kCount>
  __device__ __forceinline__ void fold(int first, const float (&partial)[kCount], float* sums) {
#pragma unroll
    for (int i = first; i < first + kCount; ++i) {
      sums[i] = fmaf(partial[i - first], scales_[i / (kVariant.run_rows() / 2) * 2 + i / 2 % 2], sums[i]);
    }
  }

 private:
  static constexpr int kRuns = kVariant.rows() / kVariant.run_rows();

  const Block<kVariant>& block_;
  float scales_[2 * kRuns];
};

template <Variant kVariant>
requires(kVariant.kind == GemmKind::kFp8Block) struct Multiplier<kVariant>
    : Fp8Multiplier<kVariant,
                    std::conditional_t<kVariant.tokens_left, TokensLeftFold<kVariant>, WeightsLeftFold<kVariant>>> {
};

}  // namespace narrows::sm90
