// What a weight format tells the Hopper GEMM. Each format has these files in formats/:
//
//   <name>.h             its FormatPolicy, which the host's planning reads too
//   <name>.cuh           its Mainloop (see pipeline.cuh)
//   <name>.cu            the instantiation of its dense kernels
//   <name>_grouped.cu    the instantiation of its grouped kernels
#pragma once

#include <span>

#include "formats/schemes.h"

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

struct FormatTraits {
  /// Of a weight's code. 16-bit floats count as pairs of bytes, and so as 8.
  int weight_bits = 8;
  /// Of one activation. With 2, a stage's tokens are two TMA boxes of 64 columns, and have no scale.
  int token_bytes = 1;
  /// Whether the weights lie in the order of MMA fragments. They then load by bulk copy, and are converted in
  /// registers.
  bool converts_weights = false;
  /// Whether the WGMMA's accumulator is partial, and is added to a float32 one every few K steps.
  bool needs_promotion = false;
  /// Whether unswapped tiles may promote less often than swapped ones, and so round differently.
  bool defers_promotion_unswapped = false;
  /// Whether each stage carries block scales for the tokens and the weights, which leaves the epilogue none to apply.
  bool block_scaled = false;
  /// Of one group scale. The groups' scales come with each stage.
  int group_scale_bytes = 0;
  /// As PackedMatrix::has_group_scales_by_row. The conversion then applies them, and the promotion does not.
  bool group_scales_by_row = false;
  /// The epilogue multiplies by 2 to this power, to undo a factor that the conversion left in the weights.
  int output_exponent = 0;
  /// Whether the epilogue of the dense kernels can correct for the activations' zero point.
  bool has_zero_point = false;

  friend bool operator==(const FormatTraits&, const FormatTraits&) = default;
};

struct FormatPolicy {
  FormatTraits traits = {};
  /// Only tiles that are the fastest for some shape, since each costs seconds of compile time.
  std::span<const CompiledTile> dense = {};
  /// The swapped tiles come first, by rising block_n.
  std::span<const CompiledTile> grouped = {};
};

/// A format that does not specialize this has no Hopper kernels.
template <WeightFormat kFormat>
inline constexpr FormatPolicy kPolicy = {};

}  // namespace narrows::gemm::sm90
