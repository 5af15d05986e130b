// One CTA's products of its strips and its tokens. A kernel says which strips those are, and stores the results.
#pragma once

#include "cuda/basic_block.cuh"
#include "cuda/launch.cuh"
#include "kernels/gemm/cuda/scale_result.cuh"
#include "kernels/gemm/gemv/mma_sync.cuh"
#include "kernels/gemm/gemv/tokens.cuh"
#include "kernels/gemm/gemv/weight_loader.cuh"
#include "kernels/gemm/grouped_params.h"
#include "kernels/gemm/sm80/formats/nibbles.cuh"
#include "kernels/gemm/sm80/formats/plain.cuh"
#include "kernels/gemm/sm80/formats/weight_only.cuh"

namespace narrows::gemm::gemv {

/// With PDL, the next kernel needs registers on the same SM.
inline constexpr int kCtasPerSm = cuda::kArch >= 90 ? 2 : 1;

/// To the mma.sync GEMM's formats, a stage looks like that of a tile with a strip for each warp.
template <WeightFormat kFormat, int kTokens>
inline constexpr sm80::KernelConfig kKernelConfig = {
    {kWarps * kStripRows, kTokens, kStripRows, kTokens}, kFormat, traits_of(kFormat)};

template <WeightFormat kFormat>
inline constexpr CodeType kTokenType = describe(kFormat).activation_type.value_or(CodeType());

template <sm80::KernelConfig kConfig>
using TokensOf = Tokens<kConfig.traits, kTokenType<kConfig.format>>;

/// kType is that of 16-bit operands. mma_sync.cuh describes a WarpMma.
template <sm80::KernelConfig kConfig, DType kType, class WarpMma = MmaSync<kConfig>>
class Cta {
 public:
  using Format = sm80::Weights<kConfig, kType>;
  using Accum = typename Format::Accum;

  /// Lane i of each warp has strip i of `strips` in `own`.
  __device__ __forceinline__ Cta(const GemmParams& params, const Plan& plan, uint8_t* memory, int strips,
                                 const Strip& own)
      : params_(params),
        plan_(plan),
        memory_(memory),
        own_(own),
        strips_(strips),
        cursor_(first_cursor(place_.warp)),
        loader_(params, plan, cuda::shared_address(memory), place_, own, cursor_) {
    if constexpr (WarpMma::kWarpsInStep > 1) cursor_.left = first_cursor(place_.warp & -WarpMma::kWarpsInStep).left;
  }

  /// Starts the copies of the tokens and of the first weights, some of those before its pdl_wait. Thread i names the
  /// scale of row i of the CTA's strips, or null past their end.
  __device__ __forceinline__ void load(const TokensOf<kConfig>& tokens, const float* channel_scale) {
    fill(0, plan_.early_stages);
    cuda::pdl_wait();
    tokens.load();
    fill(plan_.early_stages, plan_.stages);
    // In no group of its own, which would throw off the counts of the waits.
    if (!kConfig.traits.block_scaled && channel_scale != nullptr) {
      cuda::cp_async_4(cuda::shared_address(channel_scales() + threadIdx.x), channel_scale);
    }
  }

  __device__ __forceinline__ void multiply(const TokensOf<kConfig>& tokens) {
    cuda::cp_async_wait<kMaxStages>(plan_.stages - plan_.early_stages);
    tokens.finish();
    WarpMma::fence_tokens();
    __syncthreads();
    const auto multiply_strips = [&](const auto& weights) __attribute__((always_inline)) {
      int stage = 0;
#pragma unroll 1
      while (cursor_.left > 0) multiply_strip(weights, stage);
    };
    if constexpr (kWidens) {
      Format::with_fastest(params_.b, plan_.group_bytes, place_, multiply_strips);
    } else {
      multiply_strips(Format(params_.b, plan_.group_bytes, place_));
    }
    cuda::cp_async_wait_all();
    __syncthreads();
  }

  /// After `multiply`: the result for row `row` of the CTA's strips, and for token `token` of that strip's. It fills
  /// in channel.scale.
  template <bool kHasZeroPoint>
  __device__ __forceinline__ float result(int row, int token, ChannelScales channel, int first_token = 0) const {
    const int strip = row / kStripRows;
    const int first = plan_.warp_k_blocks.divide(strip * plan_.k_blocks.value());
    const int last = plan_.warp_k_blocks.divide((strip + 1) * plan_.k_blocks.value() - 1);
    const Accum* from = accumulators(strip, first) + token * kStripRows + row % kStripRows;
    Accum sum = *from;
#pragma unroll 4
    for (int warp = first; warp < last; ++warp) sum += *(from += plan_.strip_tokens * kStripRows);
    if constexpr (!kConfig.traits.block_scaled) channel.scale = channel_scales()[row];
    if constexpr (Format::kOutputExponent != 0) channel.scale *= power_of_two(Format::kOutputExponent);
    constexpr bool kHasTokenScales = kConfig.traits.token_bytes == 1 && !kConfig.traits.block_scaled;
    return scale_result<kConfig.traits.block_scaled, kHasZeroPoint,
                        std::conditional_t<kHasZeroPoint, int64_t, int32_t>>(
        sum, channel, kHasTokenScales ? token_scales()[first_token + token] : 1);
  }

 private:
  static constexpr bool kWidens = kConfig.traits.token_bytes == 2;

  __device__ __forceinline__ Cursor first_cursor(int warp) const {
    const int first = warp * plan_.warp_k_blocks.value();
    const int strip = plan_.k_blocks.divide(first);
    return {strip, first - strip * plan_.k_blocks.value(),
            min(plan_.warp_k_blocks.value(), strips_ * plan_.k_blocks.value() - first)};
  }

  __device__ __forceinline__ void fill(int first, int last) {
#pragma unroll 1
    for (int stage = first; stage < last; ++stage) loader_.load(step_after(stage * plan_.shared.stage_bytes));
  }

  /// From the stage at this offset to the next one.
  __device__ int step_after(int stage) const {
    return stage + plan_.shared.stage_bytes == plan_.shared.tokens ? -stage : plan_.shared.stage_bytes;
  }

  __device__ float* channel_scales() const { return reinterpret_cast<float*>(memory_ + plan_.shared.channel_scales); }
  __device__ const float* token_scales() const {
    return reinterpret_cast<const float*>(memory_ + plan_.shared.token_scales);
  }

  /// One warp's accumulators for one strip, as [token][row]. Both numbers rise along the sequence of K blocks, so their
  /// sum tells the parts apart.
  __device__ Accum* accumulators(int strip, int warp) const {
    return reinterpret_cast<Accum*>(memory_ + plan_.shared.scratch) + (strip + warp) * plan_.strip_tokens * kStripRows;
  }

  /// The warp's part of its next strip.
  template <class Weights>
  __device__ __forceinline__ void multiply_strip(const Weights& weights, int& stage) {
    const int first_token = own_.of_lane(cursor_.strip).token();
    const int blocks = min(cursor_.left, plan_.k_blocks.value() - cursor_.k_block);
    WarpMma mma(plan_, cuda::shared_address(memory_), place_.lane, cursor_.k_block, first_token);
    const int first_column = WarpMma::kTakesAllTokens ? first_token : 0;
    const float* scales = token_scales() + cursor_.k_block * kMaxTokens + first_token - first_column;
    Accum acc[kConfig.accumulators()] = {};
#pragma unroll 1
    for (int block = 0; block < blocks; ++block, scales += kMaxTokens) {
      if (loader_.is_done()) cuda::pdl_launch_dependents();
      cuda::cp_async_wait_for_stage(plan_.stages);
      __syncwarp();
      Weights own = weights;
      own.read({memory_ + stage, memory_ + stage + plan_.shared.stage_scales, scales});
      if constexpr (requires { requires Weights::kIsShortOfRegisters; }) cuda::end_basic_block();
      mma.multiply(own, acc);
      __syncwarp();
      const int step = step_after(stage);
      loader_.load(step);
      stage += step;
    }
    if constexpr (kWidens) weights.finish(acc);
    Accum* to = accumulators(cursor_.strip, place_.warp);
    const bool exists = WarpMma::kWarpsInStep == 1 || cursor_.strip < strips_;
#pragma unroll
    for (int i = 0; i < kConfig.accumulators(); ++i) {
      const unsigned token = place_.token(i) - first_column;
      if (exists && token < plan_.strip_tokens)
        to[token * kStripRows + cuda::accumulator_row(0, place_.lane, i)] = acc[i];
    }
    cursor_ = {cursor_.strip + 1, 0, cursor_.left - blocks};
  }

  const GemmParams& params_;
  const Plan& plan_;
  uint8_t* memory_;
  sm80::WarpPlace<kConfig> place_;
  Strip own_;
  int strips_;
  Cursor cursor_;
  WeightLoader<kConfig> loader_;
};

__device__ __forceinline__ const float* row_scale(const PackedMatrix& b, int row) {
  return b.scale + (row >> b.scale_row_shift) * b.scale_row_stride;
}

inline cuda::LaunchConfig launch_config(const Plan& plan, int64_t ctas) {
  return {.blocks = ctas, .threads = kThreads, .shared_bytes = plan.shared.end, .max_shared_carveout = true};
}

template <WeightFormat kFormat>
concept IncludedFormat = requires {
  sizeof(sm80::Weights<kKernelConfig<kFormat, kMmaTokens>, DType::kBFloat16>);
};

/// Calls body(format, type) with two integral constants, if the format has activations of kTokenBytes, and this file
/// includes its Weights.
template <int kTokenBytes, class Body>
void with_operands(const GemmParams& params, const Body& body) {
  with_format(params.b.format, [&](auto format) {
    constexpr FormatTraits kTraits = traits_of(decltype(format)::value);
    if constexpr (kTraits.token_bytes == kTokenBytes && !kTraits.is_unquantized &&
                  IncludedFormat<decltype(format)::value>) {
      if constexpr (kTokenBytes == 2) {
        if (params.a_dtype == DType::kFloat16) return body(format, std::integral_constant<DType, DType::kFloat16>());
      }
      body(format, std::integral_constant<DType, DType::kBFloat16>());
    }
  });
}

}  // namespace narrows::gemm::gemv
