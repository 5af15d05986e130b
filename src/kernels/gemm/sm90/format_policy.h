// What a weight format tells the Hopper GEMM. Each format has these files in formats/:
//
//   <name>.h             its FormatPolicy, which the host's planning reads too
//   <name>.cuh           its Mainloop (see pipeline.cuh)
//   <name>.cu            the instantiation of its dense kernels
//   <name>_grouped.cu    the instantiation of its grouped kernels
#pragma once

#include <span>

#include "kernels/gemm/cuda/format_traits.h"

namespace narrows::gemm::sm90 {

/// The most registers a thread can have at launch, and the most with which two CTAs fit an SM.
inline constexpr int kMaxRegisters = 168;
inline constexpr int kTwoCtaRegisters = 80;

struct CompiledTile {
  /// The WGMMA's N.
  int block_n;
  /// Normally the tokens are operand A and the weights B. Swapped, block_n can be as small as the batch, and weights
  /// can come from registers. Unswapped, block_n can be fitted to N, and a thread needs only two tokens' block scales.
  bool swap_ab;
  /// For each thread at launch. What a CTA leaves free lets the next kernel's CTAs wait on the same SM.
  int registers = kMaxRegisters;
};

struct FormatPolicy {
  /// Only tiles that are the fastest for some shape, since each costs seconds of compile time.
  std::span<const CompiledTile> dense = {};
  /// The swapped tiles come first, by rising block_n.
  std::span<const CompiledTile> grouped = {};
  /// As in cuda/output_exponents.h.
  int output_exponent = 0;
  /// The widest tile that serves groups of less than a K block.
  int small_groups_block_n = kMaxTileTokens;
};

/// A format that does not specialize this has no Hopper kernels.
template <WeightFormat kFormat>
inline constexpr FormatPolicy kPolicy = {};

}  // namespace narrows::gemm::sm90
