// The work of a product by experts, which only the GPU knows: runs of consecutive tokens that share an expert.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace narrows::sm90 {

/// A group's first token is a multiple of this, which aligns its block scales for the copy engine.
inline constexpr int kGroupAlignment = 4;

/// The tokens of one tile. A list of them ends early at the first empty one.
struct alignas(8) TokenGroup {
  int32_t first = 0;
  uint32_t count : 16 = 0;
  uint32_t expert : 15 = 0;
  uint32_t shares_weights : 1 = 0;  // With another group.
};

/// What a product by experts does beyond its parameters.
struct GroupedWork {
  const TokenGroup* groups = nullptr;
  /// Whether the kernel that wrote the groups has finished before the product can start, so that weights need not wait.
  /// That holds after any product by experts, which lets no later kernel start before its own groups are there.
  bool is_ready = false;
  /// Null, or each token's row in `a`, whose rows are then padded with zeros to whole slices.
  const int32_t* sources = nullptr;
  /// If positive, the two halves of the weight's rows are gates and up projections, and `out` is [m, n / 2]: their
  /// SwiGLU under this limit. Needs can_gate.
  float swiglu_limit = 0;
  /// With block scales, that SwiGLU is quantized in blocks too. `out` gets its codes, and these are laid out as
  /// `a_scale`.
  float* block_scales = nullptr;
  int64_t block_scale_stride = 0;

  [[nodiscard]] NARROWS_INLINE bool is_gated() const { return swiglu_limit > 0; }
};

}  // namespace narrows::sm90
