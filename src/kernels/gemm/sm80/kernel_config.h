// The compile-time shape of an mma.sync GEMM kernel.
//
// The weights are always operand A, so that a tile can be as narrow as the batch, and converted weights go from
// registers to the MMA. One kernel serves dense and grouped GEMMs.
#pragma once

#include <array>

#include "kernels/gemm/cuda/format_traits.h"

namespace narrows::gemm::sm80 {

struct TileShape {
  int channels;
  int tokens;
  int warp_channels;
  int warp_tokens;
};

/// By rising tokens. Converting a fragment of weights costs more than loading one of tokens, so most shapes give each
/// warp channels of its own.
inline constexpr std::array<TileShape, 6> kTileShapes = {{{128, 16, 32, 16},
                                                          {128, 32, 32, 32},
                                                          {128, 64, 32, 64},
                                                          {128, 128, 32, 64},
                                                          {256, 128, 64, 64},
                                                          {256, 128, 32, 128}}};
inline constexpr int kTileShapeCount = kTileShapes.size();

/// A stage's tokens, and its weights unless they lie in fragments, are rows of this many bytes, whose 16-byte chunks
/// are swizzled for ldmatrix.
inline constexpr int kRowBytes = 128;

struct KernelConfig : TileShape {
  WeightFormat format;
  FormatTraits traits;

  [[nodiscard]] NARROWS_INLINE constexpr int channel_warps() const { return channels / warp_channels; }
  [[nodiscard]] NARROWS_INLINE constexpr int warps() const { return channel_warps() * (tokens / warp_tokens); }
  [[nodiscard]] NARROWS_INLINE constexpr int threads() const { return 32 * warps(); }
  /// A warp's accumulator fragments of 16 × 8, along each dimension.
  [[nodiscard]] NARROWS_INLINE constexpr int channel_fragments() const { return warp_channels / 16; }
  [[nodiscard]] NARROWS_INLINE constexpr int token_fragments() const { return warp_tokens / 8; }
  /// For each thread.
  [[nodiscard]] NARROWS_INLINE constexpr int accumulators() const {
    return 4 * channel_fragments() * token_fragments();
  }

  /// A stage holds the weights, the tokens and then the scales of one K block.
  [[nodiscard]] NARROWS_INLINE constexpr int tokens_offset() const {
    return channels * kBlockK * traits.weight_bits / 8;
  }
  [[nodiscard]] NARROWS_INLINE constexpr int scales_offset() const {
    return tokens_offset() + tokens * kBlockK * traits.token_bytes;
  }

  /// As many again as the accumulators take, which a partial accumulator needs.
  [[nodiscard]] NARROWS_INLINE constexpr bool has_spare_registers() const { return accumulators() <= 64; }

  /// Whether a K block has so few MMAs that every other instruction counts.
  [[nodiscard]] NARROWS_INLINE constexpr bool is_narrow() const { return tokens <= 32; }
  /// Stream-K's fix-up waits behind the queued loads, so only a narrow tile that DRAM alone bounds has many.
  [[nodiscard]] NARROWS_INLINE constexpr int max_stages() const {
    if (is_narrow() && !traits.converts_weights) return 8;
    return tokens == 64 ? 5 : 4;
  }

  /// As many as leave each thread the registers that it needs.
  [[nodiscard]] NARROWS_INLINE constexpr int max_ctas_per_sm() const { return tokens == 16 ? 3 : tokens <= 64 ? 2 : 1; }

  /// Only shapes that are the fastest for some GEMM, since each is compiled for three architectures.
  [[nodiscard]] constexpr bool is_compiled() const {
    // Promotion, or widening FP8 beside converting the weights, would take too many registers.
    const bool is_short_of_registers = traits.block_scaled || (traits.needs_promotion && traits.converts_weights);
    const bool has_room_for_256_channels =
        !is_short_of_registers && !traits.is_unquantized && traits.weight_bits * traits.token_bytes <= 8;
    if (channels == 256) return has_room_for_256_channels && (warp_channels == 32) == traits.converts_weights;
    if (tokens == 128) return (traits.needs_promotion || !has_room_for_256_channels) && traits.token_bytes == 1;
    return tokens != 32 || !traits.is_unquantized;
  }
};

constexpr KernelConfig configure(WeightFormat format, int shape) {
  return {kTileShapes.at(shape), format, traits_of(format)};
}

/// For device code, which cannot call `configure`.
template <WeightFormat kFormat, int kShape>
inline constexpr KernelConfig kKernelConfig = configure(kFormat, kShape);

}  // namespace narrows::gemm::sm80
