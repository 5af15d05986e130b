// Four-bit weights with 8-bit activations. Each thread reads its own fragments of the stage, and upconverts them.
#pragma once

#include "kernels/gemm/cuda/e2m1_convert.cuh"
#include "kernels/gemm/cuda/int4_convert.cuh"
#include "kernels/gemm/cuda/output_exponents.h"
#include "kernels/gemm/cuda/weight_fragments.cuh"
#include "kernels/gemm/sm80/formats/products.cuh"

namespace narrows::gemm::sm80 {

/// A thread's codes of one K block, in CodeLayout::kFragments, and the way to its group scales.
template <KernelConfig kConfig, class Scale>
class NibbleRows {
 public:
  __device__ __forceinline__ NibbleRows(const PackedMatrix& b, int group_bytes, const WarpPlace<kConfig>& place)
      : groups_(count_groups(b)),
        first_codes_(place.first_channel() * kBlockK / 2 + place.lane * sizeof(uint4)),
        first_scale_(place.first_channel() / kFragmentTile * group_bytes +
                     (place.first_channel() % kFragmentTile + place.lane / 4) * sizeof(Scale)) {}

  __device__ __forceinline__ void read(const Stage& stage) {
    const auto* codes = reinterpret_cast<const uint4*>(stage.weights + first_codes_);
#pragma unroll
    for (int i = 0; i < 2 * kConfig.channel_fragments(); ++i) codes_[i / 2][i % 2] = codes[i * cuda::kWarpSize];
    scales_ = reinterpret_cast<const Scale*>(stage.scales + first_scale_);
  }

 protected:
  __device__ __forceinline__ uint2 words(int quarter, int i) const { return words_of_step(codes_[i], quarter); }

  /// Of the thread's row number `row`, which is 8 after the one before it.
  __device__ __forceinline__ Scale scale(int row, int quarter = 0) const {
    return scales_[quarter * groups_ / kRowSteps * kFragmentTile + 8 * row];
  }

  int groups_;

 private:
  int first_codes_;
  int first_scale_;
  uint4 codes_[kConfig.channel_fragments()][2];
  const Scale* scales_;
};

/// The conversion multiplies in the integer group scale, so one int32 accumulator runs over all of K.
template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt4) class Weights<kConfig, kType> : public NibbleRows<kConfig, int8_t>,
                                                                                public Int8Products {
 public:
  using NibbleRows<kConfig, int8_t>::NibbleRows;

  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) const {
    const auto converter = [&](int row) { return Int4ToInt8(this->groups_ == 0 ? 1 : this->scale(row, quarter)); };
    *operands = upconvert<Operand>(this->words(quarter, i), converter(2 * i), converter(2 * i + 1));
  }
};

/// Each group's exact int32 accumulator is promoted to float32 with its scale.
template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt4FloatGroups) class Weights<kConfig, kType>
    : public NibbleRows<kConfig, float>, public Int8Products {
 public:
  using NibbleRows<kConfig, float>::NibbleRows;
  using Accum = float;
  static constexpr bool kPromotes = true;
  /// The bits of 1.5 · 2^23. A sum below 2^22 that starts there reads as a float, and Ampere's I2F is slow.
  static constexpr int32_t kPartialStart = 0x4B400000;

  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) const {
    *operands = upconvert_times_16<Operand>(this->words(quarter, i));
  }

  template <int kCount>
  __device__ __forceinline__ void promote(int quarter, int32_t (&partial)[kCount], float (&acc)[kCount]) const {
    if (quarter + 1 < kRowSteps && (quarter + 1) * this->groups_ % kRowSteps != 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float scale = this->scale(i / 2 % (2 * kConfig.channel_fragments()), quarter) / 16;
      acc[i] = fmaf(bits_float(partial[i]) - bits_float(kPartialStart), scale, acc[i]);
      partial[i] = kPartialStart;
    }
  }
};

/// Each group's power of two goes into the exponents of its upconverted codes. A row's four lie in one word.
template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kMxFp4Fp8) class Weights<kConfig, kType>
    : public NibbleRows<kConfig, uint32_t>, public Fp8Products<false, kE2M1AsE4M3OutputExponent> {
 public:
  using NibbleRows<kConfig, uint32_t>::NibbleRows;

  __device__ __forceinline__ void read(const Stage& stage) {
    NibbleRows<kConfig, uint32_t>::read(stage);
#pragma unroll
    for (int row = 0; row < 2 * kConfig.channel_fragments(); ++row) shifts_[row] = this->scale(row);
  }

  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) const {
    *operands = e2m1_step_to_e4m3<Operand>(this->words(quarter, i), shifts_ + 2 * i, quarter);
  }

 private:
  uint32_t shifts_[2 * kConfig.channel_fragments()];
};

}  // namespace narrows::gemm::sm80
