// A warp's MMAs for one K block, which is four quarters of 32 columns.
//
// A weight format specializes Weights, in formats/<name>.cuh. It is made of (b, group_bytes, place), and has:
//
//   Accum, Partial        the types of the accumulator and of the MMA's. Without promotion they are one register.
//   kOutputExponent       as in cuda/output_exponents.h
//   read(stage)           starts a K block
//   fragment(quarter, i, operands)
//                         channel fragment i as the A operand of each of the quarter's MMAs, one for each token byte
//   mma(partial, a, b)
//   kPromotes             whether the MMAs add to a second, partial accumulator
//   kPartialStart, promote(quarter, partial, acc)
//                         with promotion: adds `partial` to `acc` if it is time, and resets it unless the block ends
#pragma once

#include "cuda/basic_block.cuh"
#include "cuda/mma_sync.cuh"
#include "cuda/shared_memory.cuh"
#include "kernels/gemm/sm80/cta.cuh"

namespace narrows::gemm::sm80 {

/// kType is that of 16-bit operands.
template <KernelConfig kConfig, DType kType>
class Weights;

struct Operand {
  uint32_t words[4];
};

/// Where one K block lies in shared memory.
struct Stage {
  const uint8_t* weights;
  /// The group scales of each 128 channels, or each channel's block scale.
  const uint8_t* scales;
  /// Each token's block scale.
  const float* token_scales;
};

/// The bytes of a row that one MMA takes.
inline constexpr int kStepBytes = 32;
inline constexpr int kRowSteps = kRowBytes / kStepBytes;

template <KernelConfig kConfig, DType kType>
class Mainloop {
 public:
  using Format = Weights<kConfig, kType>;
  using Accumulators = typename Format::Accum[kConfig.accumulators()];

  __device__ __forceinline__ Mainloop(const Arguments& arguments, const WarpPlace<kConfig>& place)
      : weights_(arguments.params.b, arguments.plan.group_bytes, place),
        // An ldmatrix loads one step of two token fragments.
        tokens_(kept<kConfig>(
            kConfig.tokens_offset() +
            swizzled_offset(place.first_token() + place.lane / 16 * 8 + place.lane % 8, place.lane / 8 % 2))) {}

  /// Calls after_quarter(quarter) for each, so that the caller's copies issue among the MMAs.
  template <class AfterQuarter>
  __device__ __forceinline__ void multiply(const uint8_t* stage, Accumulators& acc, AfterQuarter after_quarter) const {
    Format weights = weights_;  // So that nothing of one K block stays in registers for the next.
    const uint8_t* scales = stage + kConfig.scales_offset();
    weights.read({stage, scales, reinterpret_cast<const float*>(scales) + kConfig.channels});
    const uint32_t tokens = cuda::shared_address(stage) + tokens_;
    [[maybe_unused]] typename Format::Partial partial[kConfig.accumulators()];
    if constexpr (Format::kPromotes) {
#pragma unroll
      for (auto& each : partial) each = Format::kPartialStart;
    }
#pragma unroll
    for (int quarter = 0; quarter < kRowSteps; ++quarter) {
      if constexpr (Format::kPromotes) {
        multiply_quarter(weights, tokens, quarter, partial);
        weights.promote(quarter, partial, acc);
      } else {
        multiply_quarter(weights, tokens, quarter, acc);
      }
      after_quarter(quarter);
    }
  }

 private:
  static constexpr int kFragments = kConfig.channel_fragments();
  static constexpr int kSteps = kConfig.traits.token_bytes;

  static __device__ __forceinline__ void multiply_quarter(const Format& weights, uint32_t tokens, int quarter,
                                                          typename Format::Partial* sums) {
    Operand a[kFragments][kSteps];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) weights.fragment(quarter, i, a[i]);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int in_block = quarter * kSteps + step;
      const uint32_t first =
          (tokens ^ in_block % kRowSteps * kStepBytes) + in_block / kRowSteps * kConfig.tokens * kRowBytes;
#pragma unroll
      for (int j = 0; j < kConfig.token_fragments(); j += 2) {
        if (j == 8) cuda::end_basic_block();  // Only the widest warps have that many.
        uint32_t b[4];
        cuda::ldmatrix_x4(b, first + j * 8 * kRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kFragments; ++i) {
          Format::mma(sums + 4 * (j * kFragments + i), a[i % kFragments][step].words, b + i / kFragments * 2);
        }
      }
    }
  }

  Format weights_;
  int tokens_;
};

}  // namespace narrows::gemm::sm80
