// The launch plan of the GEMV kernel, which multiplies a few tokens by a packed weight.
//
// A CTA keeps all its tokens in shared memory, and takes some strips of 16 weight rows. The strips' K blocks form one
// sequence, of which each warp takes a run. So CTAs share nothing, and warps only their final accumulators.
#pragma once

#include <optional>
#include <string_view>

#include "core/fast_divmod.h"
#include "cuda/device_props.h"
#include "kernels/gemm/cuda/format_traits.h"

namespace narrows::gemm::gemv {

inline constexpr int kWarps = 16;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kStripRows = 16;
/// For each CTA. Each has a lane of every warp, and each of their rows a thread.
inline constexpr int kMaxStrips = 32;
/// Each has at least one warp to load it.
inline constexpr int kMaxTokens = kWarps;
/// The columns of one mma.sync.
inline constexpr int kMmaTokens = 8;
inline constexpr int kMaxStages = 8;
inline constexpr int kStripStateBytes = 16;
/// The loader counts chunks, and the floats of block scales, in 32 bits.
inline constexpr int64_t kMaxWeightBytes = int64_t{16} << 30;
/// What one cp.async copies, and one row of an MMA's 8 × 8 matrices.
inline constexpr int kChunkBytes = 16;

/// The most that one CTA has.
struct CtaWork {
  int strips = 1;
  /// In shared memory.
  int tokens = 1;
  /// Those that multiply each strip.
  int strip_tokens = 1;
  /// Whether warps may share a strip, which changes the order of float additions.
  bool may_split_k = true;
  /// Those that multiply together.
  int warps_in_step = 1;
  /// Whether the tokens are likely to come well after the kernel starts, so that all stages should fill before.
  bool starts_early = false;
};

/// Byte offsets. The stages come first.
struct SharedLayout {
  int stage_bytes = 0;
  /// Within a stage.
  int stage_scales = 0;
  int tokens = 0;
  int token_scales = 0;
  int channel_scales = 0;
  /// kStripStateBytes for each strip, in which a kernel keeps what it needs again after the main loop.
  int strip_states = 0;
  /// A word for each thread.
  int reduction = 0;
  /// First the floats that are to be quantized, and then the warps' accumulators.
  int scratch = 0;
  int end = 0;
};

struct Plan {
  /// Of one strip, and of one warp.
  FastDivmod k_blocks{1};
  FastDivmod warp_k_blocks{1};
  int stages = 0;
  /// Those that fill before pdl_wait.
  int early_stages = 0;
  /// As group_bytes_in_k_block.
  int group_bytes = 0;
  /// In chunks: a strip's group scales in one K block, those with its zero points, and all those of 128 rows.
  unsigned scale_chunks = 0;
  unsigned group_chunks = 0;
  unsigned tile_group_chunks = 0;
  /// 1 if a group spans two K blocks.
  int group_shift = 0;
  /// The strides of the weight's rows and of its experts.
  unsigned row_chunks = 0;
  unsigned expert_chunks = 0;
  int strip_tokens = 0;
  /// log2 of the warps that load each token.
  int token_warp_shift = 0;
  /// In shared memory, the bytes from one of a token's chunks to its next, and from one token to the next.
  int chunk_stride = 0;
  int token_stride = 0;
  /// A chunk's place is XORed with these bits of its token.
  int swizzle = 0;
  SharedLayout shared;
};

/// Divides `units` into consecutive ranges, whose sizes differ by at most one.
struct Partition {
  FastDivmod parts{1};

  struct Range {
    int first;
    int count;
  };

  [[nodiscard]] NARROWS_INLINE Range range(int units, int part) const {
    const int least = parts.divide(units);
    const int rest = units - least * parts.value();
    return {part * least + smaller(part, rest), least + (part < rest ? 1 : 0)};
  }
};

/// Why the kernel cannot read this weight, or an empty view.
std::string_view unsupported_weight_reason(const GemmParams& params);

/// Nothing if shared memory is too small.
std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const CtaWork& work);

}  // namespace narrows::gemm::gemv
