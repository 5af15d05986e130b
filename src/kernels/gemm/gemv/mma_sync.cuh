// A warp's MMAs for its K blocks of one strip.
//
// Like any WarpMma, it is made for the run's first K block in the strip and the strip's first token, and has:
//
//   kWarpsInStep          the warps that must make the same calls
//   kTakesAllTokens       whether the accumulators' columns start with the CTA's first token, and not the strip's
//   fence_tokens()        for each thread, between its stores of tokens and the barrier
//   multiply(weights, acc)
//                         adds the K block that `weights` has read, and moves on to the next
#pragma once

#include "cuda/mma_sync.cuh"
#include "kernels/gemm/gemv/plan.h"
#include "kernels/gemm/sm80/mainloop.cuh"

namespace narrows::gemm::gemv {

template <sm80::KernelConfig kConfig>
class MmaSync {
 public:
  static constexpr int kWarpsInStep = 1;
  static constexpr bool kTakesAllTokens = false;

  /// An ldmatrix loads four chunks of eight tokens. Tokens that do not exist repeat the last one.
  __device__ __forceinline__ MmaSync(const Plan& plan, uint32_t memory, int lane, int k_block, int first_token) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const unsigned token = first_token + min(8 * j + lane % 8, plan.strip_tokens - 1);
      tokens_[j] = memory + plan.shared.tokens + token * plan.token_stride + k_block * kSteps * sm80::kStepBytes +
                   (lane / 8 ^ token % 8) * kChunkBytes;
    }
  }

  static __device__ void fence_tokens() {}

  template <class Format>
  __device__ __forceinline__ void multiply(Format& weights, typename Format::Accum (&acc)[kConfig.accumulators()]) {
    constexpr int kQuarterSteps = kConfig.traits.token_bytes;
    [[maybe_unused]] typename Format::Partial partial[kConfig.accumulators()];
    if constexpr (Format::kPromotes) {
#pragma unroll
      for (auto& each : partial) each = Format::kPartialStart;
    }
    sm80::Operand a[kQuarterSteps];
    uint32_t b[kFragments][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % kQuarterSteps == 0) weights.fragment(step / kQuarterSteps, 0, a);
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        const uint32_t in_line = tokens_[j] ^ step % sm80::kRowSteps * sm80::kStepBytes;
        if (step % 2 == 0) cuda::ldmatrix_x4(b[j], in_line + step / sm80::kRowSteps * sm80::kRowBytes);
        if constexpr (Format::kPromotes) {
          Format::mma(partial + 4 * j, a[step % kQuarterSteps].words, b[j] + step % 2 * 2);
        } else {
          Format::mma(acc + 4 * j, a[step % kQuarterSteps].words, b[j] + step % 2 * 2);
        }
      }
      if constexpr (Format::kPromotes) weights.promotion(step)(partial, acc);
    }
#pragma unroll
    for (uint32_t& address : tokens_) address += kSteps * sm80::kStepBytes;
  }

 private:
  static constexpr int kFragments = kConfig.token_fragments();
  /// MMAs along a K block.
  static constexpr int kSteps = sm80::kRowSteps * kConfig.traits.token_bytes;

  uint32_t tokens_[kFragments];
};

}  // namespace narrows::gemm::gemv
