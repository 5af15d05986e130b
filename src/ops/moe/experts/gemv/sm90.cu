// The experts' GEMV for FP8 activations on Hopper. FP8 WGMMA accumulates in a way of its own, so only WGMMA gives a
// token the bits that it gets in the grouped GEMM.
#include "cuda/registers.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "ops/moe/experts/gemv/kernel.cuh"

namespace narrows::moe {
namespace {

/// A WarpMma. The four warps of a warpgroup are at the same K block of different strips, and share all the tokens.
template <gemm::sm80::KernelConfig kConfig>
class Wgmma {
 public:
  static constexpr int kWarpsInStep = cuda::kWarpgroupSize / cuda::kWarpSize;
  static constexpr bool kTakesAllTokens = true;

  __device__ __forceinline__ Wgmma(const gemv::Plan& plan, uint32_t memory, int /*lane*/, int /*k_block*/,
                                   int /*first_token*/)
      : tokens_{memory + plan.shared.tokens, static_cast<uint32_t>(plan.chunk_stride)} {}

  static __device__ void fence_tokens() { cuda::fence_proxy_async(); }

  template <class Format>
  __device__ __forceinline__ void multiply(const Format& weights, float (&acc)[kConfig.accumulators()]) {
    constexpr int kSteps = gemm::sm80::kRowSteps;
    cuda::RegisterOperand operands[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      gemm::sm80::Operand fragment;
      weights.fragment(step, 0, &fragment);
      operands[step] = bits_as<cuda::RegisterOperand>(fragment);
      cuda::fence_operand(operands[step].words);
    }
    float partial[kConfig.accumulators()] = {};
    cuda::fence_operand(partial);
    cuda::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) cuda::wgmma(partial, operands[step], tokens_, step, step > 0);
    cuda::wgmma_commit();
    cuda::wgmma_wait<0>();
    cuda::fence_operand(partial);
    weights.promotion(kSteps - 1)(partial, acc);
    tokens_.address += 2 * kSteps * tokens_.chunk_stride;
  }

 private:
  cuda::InterleavedOperand tokens_;
};

}  // namespace

void launch_gemv_sm90(const GemvArguments& arguments, void* stream) {
  gemv::with_operands<1>(arguments.projection.gemm, [&](auto format, auto type) {
    constexpr WeightFormat kFormat = decltype(format)::value;
    if constexpr (gemv::kTokenType<kFormat> == CodeType::kFp8) {
      cuda::launch(gemv_kernel<kFormat, decltype(type)::value, gemv::kMaxTokens, Wgmma>, launch_config(arguments),
                   stream, arguments);
    }
  });
}

}  // namespace narrows::moe
