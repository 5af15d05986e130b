// Low-bit weights × 16-bit activations. Each thread widens its own fragments of the stage and multiplies in the group
// scales, so one float32 accumulator runs over all of K.
#pragma once

#include "kernels/gemm/cuda/output_exponents.h"
#include "kernels/gemm/cuda/weight_fragments.cuh"
#include "kernels/gemm/sm80/formats/products.cuh"

namespace narrows::gemm::sm80 {

template <KernelConfig kConfig, DType kType, template <DType> class Widener, int kExponent = 0>
class WidenedWeights : public F16Products<kType, kExponent> {
 public:
  __device__ __forceinline__ WidenedWeights(const PackedMatrix& b, int group_bytes, const WarpPlace<kConfig>& place)
      : fragments_(b, {.first_row = place.first_channel(), .lane = place.lane, .group_bytes = group_bytes}) {}

  __device__ __forceinline__ void read(const Stage& stage) { fragments_.read(stage.weights, stage.scales); }

  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) const {
    fragments_.widen(quarter, operands, i);
  }

 private:
  WeightFragments<Widener<kType>, kConfig.traits.group_scale_bytes, kConfig.channel_fragments()> fragments_;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt4F16) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, Int4Widener> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt8F16) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, Int8Widener> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kFp8F16) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, Fp8Widener, kFp8WidenedOutputExponent> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kNvFp4) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, NvFp4Widener, kNvFp4OutputExponent> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kMxFp4) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, MxFp4Widener, kMxFp4OutputExponent> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

}  // namespace narrows::gemm::sm80
