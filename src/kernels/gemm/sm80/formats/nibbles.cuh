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

/// For formats whose group size varies. Most have one group in a K block.
template <KernelConfig kConfig, class Scale>
struct GroupedNibbleRows : NibbleRows<kConfig, Scale> {
  using NibbleRows<kConfig, Scale>::NibbleRows;

  __device__ __forceinline__ bool has_usual_scales() const { return this->groups_ == 1; }
  __device__ __forceinline__ void assume_usual_scales() { this->groups_ = 1; }
};

/// The conversion multiplies in the integer group scale, so one int32 accumulator runs over all of K.
template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt4) class Weights<kConfig, kType>
    : public GroupedNibbleRows<kConfig, int8_t>, public Int8Products {
 public:
  using Weights::GroupedNibbleRows::GroupedNibbleRows;

  /// Each fragment's quarters must come in order.
  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) {
    if (quarter == 0 || this->groups_ > 1) {
#pragma unroll
      for (int row = 2 * i; row < 2 * i + 2; ++row)
        converters_[row] = Int4ToInt8(this->groups_ == 0 ? 1 : this->scale(row, quarter));
    }
    *operands = upconvert<Operand>(this->words(quarter, i), converters_[2 * i], converters_[2 * i + 1]);
  }

 private:
  Int4ToInt8 converters_[2 * kConfig.channel_fragments()];
};

/// Each group's exact int32 accumulator is promoted to float32 with its scale.
template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt4FloatGroups) class Weights<kConfig, kType>
    : public GroupedNibbleRows<kConfig, float>, public Int8Products {
 public:
  using Weights::GroupedNibbleRows::GroupedNibbleRows;
  using Accum = float;
  static constexpr bool kPromotes = true;
  /// The bits of 1.5 · 2^23. A sum below 2^22 that starts there reads as a float, and Ampere's I2F is slow.
  static constexpr int32_t kPartialStart = 0x4B400000;

  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) const {
    *operands = upconvert_times_16<Operand>(this->words(quarter, i));
  }

  __device__ __forceinline__ auto promotion(int quarter) const {
    constexpr int kRows = 2 * kConfig.channel_fragments();
    const bool ends_group = quarter + 1 == kRowSteps || (quarter + 1) * this->groups_ % kRowSteps == 0;
    float scales[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) scales[row] = this->scale(row, quarter) / 16;
    return [=](int32_t* partial, float* acc) {
      if (!ends_group) return;
#pragma unroll
      for (int i = 0; i < kConfig.accumulators(); ++i) {
        acc[i] = fmaf(bits_float(partial[i]) - bits_float(kPartialStart), scales[i / 2 % kRows], acc[i]);
        partial[i] = kPartialStart;
      }
    };
  }
};

/// Each group's power of two goes into the exponents of its upconverted codes. A row's four lie in one word.
template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kMxFp4Fp8) class Weights<kConfig, kType>
    : public NibbleRows<kConfig, uint32_t>, public Fp8Products<kConfig, false, kE2M1AsE4M3OutputExponent> {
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
