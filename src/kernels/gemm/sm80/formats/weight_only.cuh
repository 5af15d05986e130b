// Low-bit weights × 16-bit activations. Each thread widens its own fragments of the stage and multiplies in the group
// scales, so one float32 accumulator runs over all of K.
#pragma once

#include <type_traits>

#include "kernels/gemm/cuda/output_exponents.h"
#include "kernels/gemm/cuda/weight_fragments.cuh"
#include "kernels/gemm/sm80/formats/products.cuh"

namespace narrows::gemm::sm80 {

template <KernelConfig kConfig, DType kType, class Widener, int kExponent = 0>
class WidenedWeights : public F16Products<kType, kExponent> {
 public:
  /// Whether the GEMV, with 64 registers a thread, would spill unless it ends the basic block after `read`.
  static constexpr bool kIsShortOfRegisters = std::is_same_v<Widener, Int4Widener<DType::kBFloat16>>;

  __device__ __forceinline__ WidenedWeights(const PackedMatrix& b, int group_bytes, const WarpPlace<kConfig>& place)
      : fragments_(b, {.first_row = place.first_channel(), .lane = place.lane, .group_bytes = group_bytes}) {}

  __device__ __forceinline__ void read(const Stage& stage) { fragments_.read(stage.weights, stage.scales); }

  __device__ __forceinline__ void fragment(int quarter, int i, Operand* operands) const {
    fragments_.widen(quarter, operands, i);
  }

  /// For the GEMV: calls body(weights) with the fastest class for `b`, whose `finish` must then get the accumulators.
  template <class Body>
  static __device__ __forceinline__ void with_fastest(const PackedMatrix& b, int group_bytes,
                                                      const WarpPlace<kConfig>& place, const Body& body) {
    with_fastest_widener<Widener>(
        b, [&](auto widener) __attribute__((always_inline)) {
          body(WidenedWeights<kConfig, kType, typename decltype(widener)::type, kExponent>(b, group_bytes, place));
        });
  }
  __device__ __forceinline__ void finish(float (&acc)[kConfig.accumulators()]) const { fragments_.finish(acc); }

 private:
  WeightFragments<Widener, kConfig.traits.group_scale_bytes, kConfig.channel_fragments()> fragments_;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt4F16) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, Int4Widener<kType>> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kInt8F16) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, Int8Widener<kType>> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kFp8F16) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, Fp8Widener<kType>, kFp8WidenedOutputExponent> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kNvFp4) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, NvFp4Widener<kType>, kNvFp4OutputExponent> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

template <KernelConfig kConfig, DType kType>
requires(kConfig.format == WeightFormat::kMxFp4) class Weights<kConfig, kType>
    : public WidenedWeights<kConfig, kType, MxFp4Widener<kType>, kMxFp4OutputExponent> {
 public:
  using Weights::WidenedWeights::WidenedWeights;
};

}  // namespace narrows::gemm::sm80
