// The work list of a grouped GEMM. Only the GPU knows how many tokens each expert gets, so a kernel writes the list.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace narrows::gemm {

/// A tile's first token is a multiple of this, so that its block scales are 16-byte aligned for bulk copies.
inline constexpr int kTokenAlignment = 4;
/// The most tokens in a tile, with any format.
inline constexpr int kMaxTileTokens = 256;

/// One tile along M: consecutive tokens of one expert. A list of them ends at the first empty one.
struct alignas(8) ExpertTile {
  int32_t first = 0;
  uint32_t count : 16 = 0;
  uint32_t expert : 15 = 0;
  uint32_t shares_weights : 1 = 0;  // Whether the expert has other tiles.
};

/// How experts' tokens are cut into tiles. Both GEMMs of an MoE layer use the same list.
struct ExpertTiling {
  /// Whether the weights are the MMA's A operand, so that the tokens' dimension can shrink to fit each tile.
  bool swap_ab = true;
  /// The most tokens in a tile.
  int capacity = 0;
  /// A tile takes as long as if its tokens were rounded up to a multiple of this.
  int step = 0;
  /// Whether CTAs claim tiles one at a time, so that the list need not balance them.
  bool is_dynamic = false;
  /// Upper bounds: the length of the list, and the rows that it spans, alignment gaps included.
  int tiles = 0;
  int tokens = 0;
};

/// Spreads a list's light tiles evenly among its heavy ones, so that DRAM and the tensor cores work at the same time.
/// Only a dynamic scheduler can balance such a list.
struct Interleaving {
  uint32_t heavy;
  uint32_t light;

  /// A tile's place, from the one that it has with all the heavy tiles first. A list too long for 32-bit products
  /// stays as it is.
  NARROWS_INLINE uint32_t operator()(uint32_t place) const {
    if (heavy == 0 || light == 0 || larger(heavy, light) > UINT16_MAX) return place;
    if (place < heavy) return place + place * light / heavy;
    return place - heavy + ((place - heavy + 1) * heavy + light - 1) / light;
  }
};

/// A grouped GEMM's work list, and what is fused into its loads and its epilogue.
struct GroupedWork {
  const ExpertTile* tiles = nullptr;
  /// With ExpertTiling::is_dynamic, a counter of this GEMM's own, which is zeroed along with the list.
  int32_t* claimed = nullptr;
  /// Whether the list is complete before this kernel can start, so that weights may load before pdl_wait. That holds
  /// after another grouped GEMM, which launches its dependents only once it has seen the list itself.
  bool is_ready = false;
  /// If not null, the GEMM gathers: each token's row in `a`. Those rows are zero-padded to whole K blocks.
  const int32_t* sources = nullptr;
  /// If positive, the epilogue applies SwiGLU with this limit. The weight's first n / 2 rows are then gates and the
  /// rest up projections, and `out` is [m, n / 2].
  float swiglu_limit = 0;
  /// With block scales, the epilogue also quantizes the SwiGLU. `out` gets the codes, and these the scales, in the
  /// layout of GemmParams::a_scale.
  float* block_scales = nullptr;
  int64_t block_scale_stride = 0;

  [[nodiscard]] NARROWS_INLINE bool is_gated() const { return swiglu_limit > 0; }
};

}  // namespace narrows::gemm
