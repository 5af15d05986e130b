// The arithmetic of every GPU epilogue, so that both families round alike.
#pragma once

#include <cstdint>
#include <type_traits>

namespace narrows::gemm {

struct ChannelScales {
  float scale;
  float bias;
  int32_t zero_point_term;
};

/// `Integer` is wide enough for the accumulator less its zero-point term.
template <bool kBlockScaled, bool kHasZeroPoint, class Integer, class Accum>
__device__ __forceinline__ float scale_result(Accum value, const ChannelScales& channel, float token_scale) {
  if constexpr (kBlockScaled) {
    return value + channel.bias;
  } else if constexpr (std::is_same_v<Accum, float>) {
    return fmaf(value * channel.scale, token_scale, channel.bias);
  } else {
    Integer exact = static_cast<int32_t>(value);
    if constexpr (kHasZeroPoint) exact -= channel.zero_point_term;
    return fmaf(static_cast<float>(exact) * channel.scale, token_scale, channel.bias);
  }
}

}  // namespace narrows::gemm
