// Launch plans of the Hopper matrix product. Pure functions of shapes and device facts, so they are tested on any host.
#pragma once

#include <cstdint>
#include <optional>

#include "cuda/runtime.h"
#include "kernels/gemm/params.h"
#include "kernels/gemm/sm90/tiles.h"
#include "kernels/gemm/sm90/variant.h"

namespace narrows::sm90 {

/// Results leave through shared memory in chunks of this many lines of the right operand.
inline constexpr int kChunkLines = 16;
inline constexpr int kChunkBytes = kChunkLines * kLeftLines / 2 * 2;  // For one warpgroup.
/// A sender takes pieces of two chunks from each warpgroup. An odd width repeats its last chunk but one.
inline constexpr int kPieceLines = 2 * kChunkLines;
inline constexpr int kPieceBytes = 4 * kChunkBytes;
NARROWS_INLINE constexpr int count_pieces(int width) { return static_cast<int>(ceil_div(width, kPieceLines)); }
/// The chunks in one store of a product that is not by experts.
NARROWS_INLINE constexpr int box_chunks(const Variant& variant) {
  return variant.has_sender() || variant.tokens_left ? 2 : variant.width / kChunkLines;
}
/// Otherwise they pass through it as patches: one warp's sums of 16 rows by 8 tokens, with padding against bank
/// conflicts.
inline constexpr int kPatchTokens = 8;
inline constexpr int kPatchBytes = 576;

/// What one block of a split sends to another: the sums of a warpgroup.
NARROWS_INLINE constexpr int shared_sum_bytes(int width) { return width * kLeftLines / 2 * 4; }

/// A group's results leave in passes of this many tokens, or twice as many if gated.
inline constexpr int kGroupPassTokens = 128;

/// A stage's block scales are one for each token, and then up to this many for the runs of rows.
inline constexpr int kMaxRuns = 8;

/// The free decisions.
struct Choice {
  /// As in Variant. With the tokens on the left, a plan needs results it can stage.
  int width = 16;
  bool tokens_left = false;
  /// 2 makes two blocks each load half of their common right operand for both.
  int pair = 1;
  /// Blocks that share K and add their sums through each other's shared memory. Needs can_split.
  int split = 1;
  /// 2 keeps a block within half of an SM's shared memory. Needs is_light.
  int blocks_per_sm = 1;
  /// Unset lets the next kernels start with this one. Otherwise they start when so many bytes of weights are left to
  /// load, so that their own loads fill the gap between the two.
  std::optional<int> release_lead = std::nullopt;
  /// If not zero, all blocks together keep about so many bytes of weights in flight while they wait for the tokens.
  int paced_bytes = 0;
};

/// Byte offsets into dynamic shared memory. The stages start at 0, each with its weights and then its tokens.
struct SharedLayout {
  int stages = 0;
  int stage_bytes = 0;
  int staging = 0;
  int staging_chunks = 0;  // For each warpgroup; 0 without staging.
  int scales = 0;          // For each stage, its block scales or group scales.
  int scale_bytes = 0;
  int factors = 0;
  int barriers = 0;
  int end = 0;
};

struct Plan {
  Variant variant;
  DenseTiles tiles;
  SharedLayout shared;
  /// The next kernels may start when a block has asked for this many slices of tokens, or for all. 0 is at its start.
  int release_after = 0;
  /// One block's part of Choice::paced_bytes.
  int paced_bytes = 0;
};

/// Whether results can leave through the copy engine. That path rounds to 16 bits, needs rows that start at multiples
/// of 16 bytes, and corrects for a zero point in int32.
bool can_stage(const GemmParams& params);

/// Those kernels have only the staged epilogue, and read square block scales only.
bool allows_tokens_left(const GemmParams& params);

SharedLayout arrange_shared(const GemmParams& params, const cuda::DeviceProps& gpu, const Choice& choice,
                            const DenseTiles& tiles, bool has_sender);

/// Nothing if the choice does not fit the product or the GPU.
std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const Choice& choice);

/// The choice that a cost model expects to be fastest. make_plan accepts it.
Choice choose(const GemmParams& params, const cuda::DeviceProps& gpu);

/// For tests and tuning: this thread's products use `choice`, until it is unset.
void force_choice(std::optional<Choice> choice);

}  // namespace narrows::sm90
