// How a GPU call is divided among CTAs: head blocks, split-KV, and the shared memory layout. Plain C++, so it is tested
// without a GPU.
#pragma once

#include <array>
#include <cstdint>

#include "core/fast_divmod.h"
#include "cuda/runtime.h"
#include "ops/sparse_mla/params.h"

namespace narrows::mla {

/// A KV tile is 64 consecutive positions of a row's KV list in one cache. In shared memory it is a series of boxes,
/// each 64 tokens × 64 dimensions of 16-bit elements, with the 128-byte swizzle.
inline constexpr int kTileTokens = 64;
inline constexpr int kBoxDims = 64;
inline constexpr int kBoxRowBytes = 2 * kBoxDims;
inline constexpr int kBoxBytes = kTileTokens * kBoxRowBytes;
inline constexpr int kValueBoxes = kMlaValueDims / kBoxDims;

/// The sizes of a head block: the heads that one CTA processes at once. With 64, the heads are the M dimension of both
/// GEMMs. With fewer, A and B are swapped, and they are N.
inline constexpr int kMaxBlockHeads = 64;
inline constexpr std::array kBlockHeadSizes{8, 16, 32, kMaxBlockHeads};

/// The depth of the ring of tile descriptors: how many KV tiles can be in flight in a CTA.
inline constexpr int kDescriptors = 8;

/// Shared memory holds the tile descriptors and mbarriers in this many bytes, then Q, and then the pipeline stages.
inline constexpr int kControlBytes = 11 * 1024;

/// A stage holds one KV tile, and ends with that tile's softmax probabilities, [heads, tokens].
struct SharedLayout {
  int first_stage = 0;
  int stage_bytes = 0;
  int stages = 0;

  [[nodiscard]] NARROWS_INLINE int end() const { return first_stage + stages * stage_bytes; }
};

/// A row's number of KV tiles: in `kv`, and in both caches together.
struct RowTiles {
  int kv;
  int all;

  [[nodiscard]] NARROWS_INLINE static RowTiles of(const SparseMlaParams& params, const MlaRowView& view) {
    const auto tiles_of = [](uint32_t tokens) { return static_cast<int>((tokens + kTileTokens - 1) / kTileTokens); };
    const int kv = tiles_of(params.kv.list_length(view.kv));
    return {kv, kv + tiles_of(params.compressed.list_length(view.compressed))};
  }
};

/// The schedule of the persistent kernel. A work item is one (query row, KV split, head block). Splits are interleaved:
/// of n splits, each takes every n-th KV tile.
///
/// The host cannot see sequence lengths, so it sizes a pass for the length that it expects. A pass has
/// `splits_per_pass` splits of every row, and its work items go to the CTAs round-robin. A row that the GPU finds much
/// longer takes more splits in further passes. Each pass starts at another CTA, which spreads that row over more SMs.
struct SplitKvPlan {
  /// A row whose work items would have more KV tiles than this takes another pass, if there is one.
  static constexpr int kLongItemTiles = 16;

  int block_heads = 0;
  /// FlashMLA's crossover. CTAs 2i and 2i + 1 form a cluster and take the two head blocks of a row. Each dequantizes
  /// half of every KV tile, for both.
  bool crossover = false;
  FastDivmod head_blocks;
  FastDivmod splits_per_pass;
  int items_per_pass = 0;
  int passes = 1;
  int blocks = 0;      // The CTAs of the grid.
  int pass_shift = 0;  // From the first CTA of a pass to that of the next.
  SharedLayout shared;
  /// How many tiles the scheduler warp may run ahead. A small value keeps prefetched KV tokens from evicting each other
  /// from L2.
  int lookahead = 0;
  bool prefetch_kv = false;

  [[nodiscard]] NARROWS_INLINE int max_splits() const { return passes * splits_per_pass.value(); }

  /// The number of splits of a row with that many KV tiles. The attention and combine kernels must agree on it.
  [[nodiscard]] NARROWS_INLINE int splits_of(int tiles) const {
    if (tiles <= 1) return 1;
    const int passes_taken = smaller(splits_per_pass.divide(tiles - 1) / kLongItemTiles + 1, passes);
    return smaller(passes_taken * splits_per_pass.value(), tiles);
  }

  /// A CTA's work items in a pass are this one and every `blocks`-th after it, below items_per_pass.
  [[nodiscard]] NARROWS_INLINE int first_item(int cta, int pass) const {
    const int item = cta - pass * pass_shift;
    return item < 0 ? item + blocks : item;
  }
};

SplitKvPlan make_plan(const SparseMlaParams& params, const cuda::DeviceProps& gpu, int block_heads,
                      int splits_per_pass);

/// The plan that a cost model expects to be the fastest. With batch_invariant, only the number of heads decides.
SplitKvPlan choose_plan(const SparseMlaParams& params, const cuda::DeviceProps& gpu);

/// No plan's partial results take more.
int64_t max_partials_bytes(int heads, const cuda::DeviceProps& gpu);

}  // namespace narrows::mla
