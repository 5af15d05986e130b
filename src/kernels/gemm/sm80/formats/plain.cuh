// Weights in plain rows, of the activations' type: int8, E4M3 or 16-bit floats.
#pragma once

#include "kernels/gemm/sm80/formats/products.cuh"

namespace narrows::gemm::sm80 {

/// Loads the A operands with ldmatrix.
template <KernelConfig kConfig>
class PlainRows {
 public:
  __device__ __forceinline__ PlainRows(const PackedMatrix&, int /*group_bytes*/, const WarpPlace<kConfig>& place)
      : address_(opaque(swizzled_offset(place.first_channel() + place.lane % 16, place.lane / 16))) {}

  __device__ __forceinline__ void read(const Stage& stage) { address_ += cuda::shared_address(stage.weights); }

  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) const {
    cuda::ldmatrix_x4(operands->words, (address_ ^ quarter * kStepBytes) + i * 16 * kRowBytes);
  }

 private:
  uint32_t address_;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt8) class Weights<kConfig, kType> : public PlainRows<kConfig>,
                                                                                public Int8Products {
 public:
  using PlainRows<kConfig>::PlainRows;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kF16) class Weights<kConfig, kType> : public PlainRows<kConfig>,
                                                                               public F16Products<kType> {
 public:
  using PlainRows<kConfig>::PlainRows;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kFp8) class Weights<kConfig, kType> : public PlainRows<kConfig>,
                                                                               public Fp8Products<kConfig, true> {
 public:
  using PlainRows<kConfig>::PlainRows;
};

/// Each K block's promotion multiplies by the token's scale and by the weight block's.
template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kFp8Block) class Weights<kConfig, kType> : public PlainRows<kConfig>,
                                                                                    public Fp8Products<kConfig, true> {
 public:
  static constexpr bool kPromotes = true;
  static constexpr int kOutputExponent = 0;

  __device__ __forceinline__ Weights(const PackedMatrix& b, int group_bytes, const WarpPlace<kConfig>& place)
      : PlainRows<kConfig>(b, group_bytes, place), place_(place), row_stride_(b.has_block_scales_by_row() ? 1 : 0) {}

  __device__ __forceinline__ bool has_usual_scales() const { return row_stride_ == 0; }
  __device__ __forceinline__ void assume_usual_scales() { row_stride_ = 0; }

  __device__ __forceinline__ void read(const Stage& stage) {
    PlainRows<kConfig>::read(stage);
    scales_ = reinterpret_cast<const float*>(stage.scales);
    token_scales_ = stage.token_scales;
  }

  __device__ __forceinline__ auto promotion(int quarter) const {
    float rows[kRows];
    float tokens[kTokens];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows[i] = scales_[place_.channel(0) + 8 * i * row_stride_] * cuda::kE4M3ProductScale;
#pragma unroll
    for (int j = 0; j < kTokens; ++j) tokens[j] = token_scales_[place_.token(0) + j / 2 * 8 + j % 2];
    return [=](const float* partial, float* acc) {
      if (quarter + 1 < kRowSteps) return;
#pragma unroll
      for (int i = 0; i < kConfig.accumulators(); ++i) {
        acc[i] = fmaf(partial[i], rows[i / 2 % kRows] * tokens[i / 2 / kRows * 2 + i % 2], acc[i]);
      }
    };
  }

 private:
  /// Of each thread.
  static constexpr int kRows = 2 * kConfig.channel_fragments();
  static constexpr int kTokens = 2 * kConfig.token_fragments();

  WarpPlace<kConfig> place_;
  /// 0 if a warp's rows share their scales.
  int row_stride_;
  const float* scales_ = nullptr;
  const float* token_scales_ = nullptr;
};

}  // namespace narrows::gemm::sm80
