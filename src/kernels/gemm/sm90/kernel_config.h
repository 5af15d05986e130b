// The compile-time parameters of one instantiation of the Hopper GEMM kernel, and what follows from them.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/gemm/cuda/tile_scheduler.h"
#include "kernels/gemm/sm90/formats/formats.h"

namespace narrows::gemm::sm90 {

/// Operand A always has 128 rows, 64 for each of the two consumer warpgroups. Only B's row count, block_n, varies.
inline constexpr int kBlockM = 128;
inline constexpr int kWarpgroupM = kBlockM / 2;
inline constexpr int kConsumerWarps = 8;

/// The WGMMA Ns among which a kernel with has_dynamic_n chooses for each tile.
inline constexpr std::array<int, 6> kDynamicNs = {32, 64, 96, 144, 192, 256};
template <int kN>
inline constexpr int kNextDynamicN = *std::upper_bound(kDynamicNs.begin(), kDynamicNs.end(), kN);
inline constexpr int kFirstDynamicN = kDynamicNs.front();

struct KernelId {
  WeightFormat format = {};
  /// As in CompiledTile.
  int block_n = 16;
  bool swap_ab = true;
  /// Whether tiles come from a list of ExpertTile.
  bool grouped = false;

  friend bool operator==(const KernelId&, const KernelId&) = default;
};

struct KernelConfig : KernelId {
  FormatTraits traits = {};
  int output_exponent = 0;
  int registers = kMaxRegisters;

  [[nodiscard]] NARROWS_INLINE constexpr int channels() const { return swap_ab ? kBlockM : block_n; }
  [[nodiscard]] NARROWS_INLINE constexpr int tokens() const { return swap_ab ? block_n : kBlockM; }
  /// Of the weights in one stage.
  [[nodiscard]] NARROWS_INLINE constexpr int weight_row_bytes() const { return kBlockK * traits.weight_bits / 8; }

  [[nodiscard]] NARROWS_INLINE constexpr int token_row_bytes() const { return kBlockK * traits.token_bytes; }

  [[nodiscard]] NARROWS_INLINE constexpr bool has_token_scales() const {
    return traits.token_bytes == 1 && !traits.block_scaled;
  }

  /// Grouped GEMM with A and B swapped: a stage's token count is a run-time value, and each tile uses the smallest
  /// WGMMA N that covers its tokens.
  [[nodiscard]] NARROWS_INLINE constexpr bool has_dynamic_n() const { return grouped && swap_ab; }

  /// The decode kernels that an SM's arithmetic bounds also have half of the first of kDynamicNs.
  [[nodiscard]] NARROWS_INLINE constexpr int smallest_dynamic_n() const {
    return block_n == kFirstDynamicN && has_large_operands() ? kFirstDynamicN / 2 : kFirstDynamicN;
  }

  [[nodiscard]] NARROWS_INLINE constexpr bool has_zero_point() const { return traits.has_zero_point && !grouped; }

  /// Whether the epilogue can apply SwiGLU. Swapped, that interleaves gate and up rows in A, which a promotion that
  /// applies scales does not allow for.
  [[nodiscard]] NARROWS_INLINE constexpr bool can_fuse_swiglu() const {
    return grouped && (!swap_ab || !traits.promotes_with_scales());
  }

  /// gcd(channels, 128): the longest run of output channels that always shares one weight block scale.
  [[nodiscard]] NARROWS_INLINE constexpr int channels_per_scale() const {
    return smaller<int>(channels() & -channels(), kScaleBlock);
  }

  /// For larger tiles, the reduction would cost more than split-K saves.
  [[nodiscard]] NARROWS_INLINE constexpr bool can_split_k() const {
    return !grouped && block_n <= (swap_ab ? 128 : 80);
  }

  /// Only for the main loops that an SM's arithmetic bounds even with few tokens, so that an idle SM is lost time.
  [[nodiscard]] NARROWS_INLINE constexpr bool can_stream_k() const {
    return can_split_k() &&
           (has_large_operands() ? accumulator_registers() < 128 : traits.converts_weights && block_n == 16);
  }

  /// For each consumer thread. Promotion needs a second, partial accumulator.
  [[nodiscard]] NARROWS_INLINE constexpr int accumulator_registers() const {
    return traits.needs_promotion ? block_n : block_n / 2;
  }

  /// Whether a thread's converted weights can take 32 registers: a K block in 16 bits, or two in 8.
  [[nodiscard]] NARROWS_INLINE constexpr bool has_large_operands() const {
    return traits.converts_weights && (traits.token_bytes == 2 || traits.needs_promotion);
  }

  /// Whether it may promote less often than a swapped tile, and so round differently.
  [[nodiscard]] constexpr bool defers_promotion() const {
    return !swap_ab && traits.needs_promotion && !traits.block_scaled;
  }

  /// See store_warp.cuh.
  [[nodiscard]] NARROWS_INLINE constexpr bool has_store_warp() const { return !has_dynamic_n() && block_n >= 128; }

  [[nodiscard]] NARROWS_INLINE constexpr bool fits_two_ctas() const { return registers <= kTwoCtaRegisters; }
};

inline constexpr auto kPolicies = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{kPolicy<static_cast<WeightFormat>(kIndex)>...};
}
(std::make_index_sequence<kWeightFormatCount>());

constexpr const FormatPolicy& policy_of(WeightFormat format) { return kPolicies.at(static_cast<size_t>(format)); }

/// A dynamic N that is no kernel of its own takes the register budget of the dense tile of its shape.
constexpr KernelConfig configure(const KernelId& id) {
  const FormatPolicy& policy = policy_of(id.format);
  KernelConfig config = {id, traits_of(id.format), policy.output_exponent};
  for (const auto& tiles : {policy.dense, id.grouped ? policy.grouped : policy.dense}) {
    for (const CompiledTile& tile : tiles) {
      if (tile.block_n == id.block_n && tile.swap_ab == id.swap_ab) config.registers = tile.registers;
    }
  }
  return config;
}

/// For device code, which cannot call `configure`.
template <WeightFormat kFormat, int kBlockN, bool kSwapAB, bool kGrouped>
inline constexpr KernelConfig kKernelConfig = configure({kFormat, kBlockN, kSwapAB, kGrouped});

}  // namespace narrows::gemm::sm90
