// The epilogue: scales the accumulators, adds the bias and stores the tile. An accumulator's rows are output channels
// and its columns tokens, so 16-bit results are transposed in registers on their way out.
#pragma once

#include <type_traits>

#include "cuda/convert.cuh"
#include "kernels/gemm/cuda/scale_result.cuh"
#include "kernels/gemm/sm80/cta.cuh"

namespace narrows::gemm::sm80 {

template <KernelConfig kConfig, int kOutputExponent>
class Epilogue {
 public:
  __device__ __forceinline__ explicit Epilogue(const GemmParams& params) : params_(params) {}

  /// Each thread starts to load the scales of one channel and one token.
  __device__ __forceinline__ void load_scales(const Arguments& arguments, const WarpPlace<kConfig>& place,
                                              const Tile& tile) {
    const int own = place.thread();
    if (own < kConfig.channels) {
      const int row = min(tile.channel + own, static_cast<int>(params_.n) - 1);
      if constexpr (!kConfig.traits.block_scaled) channel_.scale = *channel_scales(arguments, tile, own);
      channel_.bias = params_.bias_at(row);
      if constexpr (kConfig.traits.has_zero_point) channel_.zero_point_term = params_.zero_point_term(row);
    }
    if (kHasTokenScales && own < tile.tokens) {
      token_scale_ = __ldcg(params_.a_scale + source_row(arguments, tile, own) * params_.a_scale_stride);
    }
  }

  /// Hands the scales to the whole CTA, through a stage that the main loop has finished with.
  __device__ __forceinline__ void share_scales(const WarpPlace<kConfig>& place, uint8_t* stage) {
    const int own = place.thread();
    shared_ = reinterpret_cast<SharedScales*>(stage);
    if (kOutputExponent != 0) channel_.scale *= power_of_two(kOutputExponent);
    if (own < kConfig.channels) shared_->channels[own] = channel_;
    if (kHasTokenScales && own < kConfig.tokens) shared_->tokens[own] = token_scale_;
    __syncthreads();
  }

  template <class Accum>
  __device__ __forceinline__ void store(const WarpPlace<kConfig>& place, const Tile& tile,
                                        const Accum (&acc)[kConfig.accumulators()]) const {
    float values[kCount];
    if (kConfig.traits.has_zero_point && params_.a_zero_point != nullptr) {
      scale<true>(place, acc, values);
    } else {
      scale<false>(place, acc, values);
    }
    const bool is_float32 = params_.out_dtype == DType::kFloat32;
    if (!is_float32 && params_.n % 4 == 0 && is_aligned(params_.out, sizeof(uint2))) {
      store_transposed(place, tile, values);
    } else {
      store_elements(place, tile, values);
    }
  }

 private:
  static constexpr int kCount = kConfig.accumulators();
  static constexpr int kFragments = kConfig.channel_fragments();
  static constexpr bool kHasTokenScales = kConfig.traits.token_bytes == 1 && !kConfig.traits.block_scaled;

  struct SharedScales {
    ChannelScales channels[kConfig.channels];
    float tokens[kConfig.tokens];
  };
  static_assert(sizeof(SharedScales) <= kConfig.scales_offset() && kConfig.channels <= kConfig.threads());

  template <bool kHasZeroPoint, class Accum>
  __device__ __forceinline__ void scale(const WarpPlace<kConfig>& place, const Accum (&acc)[kCount],
                                        float (&values)[kCount]) const {
    using Integer = std::conditional_t<kHasZeroPoint, int64_t, int32_t>;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = scale_result<kConfig.traits.block_scaled, kHasZeroPoint, Integer>(
          acc[i], shared_->channels[place.channel(i)], kHasTokenScales ? shared_->tokens[place.token(i)] : 1);
    }
  }

  /// Each lane ends with four consecutive channels of one token, so a quad writes a whole sector.
  __device__ __forceinline__ void store_transposed(const WarpPlace<kConfig>& place, const Tile& tile,
                                                   const float (&values)[kCount]) const {
    const bool is_odd = place.lane % 2 != 0;
    const int token = place.first_token() + place.lane / 4;
    const int channel = tile.channel + place.first_channel() + (is_odd ? 8 : 0) + (place.lane & 2) * 2;
    const int channels_left = static_cast<int>(params_.n) - channel;
    uint16_t* to = static_cast<uint16_t*>(params_.out) + (tile.token + token) * params_.n + channel;
#pragma unroll
    for (int j = 0; j < kConfig.token_fragments(); ++j, to += 8 * params_.n) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const float* own = values + 4 * (j * kFragments + i);
        const uint32_t upper = cuda::movmatrix_trans(cuda::pack_pair(params_.out_dtype, own[0], own[1]));
        const uint32_t lower = cuda::movmatrix_trans(cuda::pack_pair(params_.out_dtype, own[2], own[3]));
        const uint32_t received = __shfl_xor_sync(cuda::kFullMask, is_odd ? upper : lower, 1);
        const uint2 words = is_odd ? uint2{received, lower} : uint2{upper, received};
        if (token + 8 * j < tile.tokens && 16 * i < channels_left) *reinterpret_cast<uint2*>(to + 16 * i) = words;
      }
    }
  }

  /// Any output type and alignment. The loop is rolled to keep the code small, so it shifts the registers down.
  __device__ __forceinline__ void store_elements(const WarpPlace<kConfig>& place, const Tile& tile,
                                                 float (&values)[kCount]) const {
    constexpr int kEach = 4 * kFragments;
#pragma unroll 1
    for (int first = 0; first < kConfig.warp_tokens; first += 8) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int token = first + place.token(i);
        const int channel = tile.channel + place.channel(i);
        if (token < tile.tokens && channel < params_.n) {
          store_float(params_.out, params_.out_dtype, (tile.token + token) * params_.n + channel, values[i]);
        }
      }
#pragma unroll
      for (int i = kEach; i < kCount; ++i) values[i - kEach] = values[i];
    }
  }

  const GemmParams& params_;
  ChannelScales channel_ = {};
  float token_scale_ = 0;
  SharedScales* shared_ = nullptr;
};

}  // namespace narrows::gemm::sm80
