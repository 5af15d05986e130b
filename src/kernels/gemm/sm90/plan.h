// Launch plans of the Hopper GEMM. They are pure functions of shapes and device properties, so any host tests them.
#pragma once

#include <cstdint>
#include <optional>

#include "cuda/runtime.h"
#include "kernels/gemm/cuda/tile_scheduler.h"
#include "kernels/gemm/params.h"
#include "kernels/gemm/sm90/kernel_config.h"

namespace narrows::gemm::sm90 {

/// The TMA epilogue stages its output in chunks: one warpgroup's 64 × 16 results, from one stmatrix in each warp.
inline constexpr int kChunkN = 16;
inline constexpr int kChunkBytes = kChunkN * kWarpgroupM * 2;
/// A store warp takes subtiles of two chunks from each warpgroup. If 32 does not divide block_n, the last subtile
/// overlaps the one before it.
inline constexpr int kSubtileN = 2 * kChunkN;
inline constexpr int kSubtileBytes = 4 * kChunkBytes;
NARROWS_INLINE constexpr int count_subtiles(int block_n) { return static_cast<int>(ceil_div(block_n, kSubtileN)); }
/// The chunks in one TMA store of a dense GEMM.
NARROWS_INLINE constexpr int chunks_per_store(const KernelConfig& config) {
  return config.has_store_warp() || !config.swap_ab ? 2 : config.block_n / kChunkN;
}
/// The generic epilogue transposes one fragment at a time: a warp's accumulators for 16 channels × 8 tokens, padded
/// against bank conflicts.
inline constexpr int kFragmentTokens = 8;
inline constexpr int kFragmentBytes = 576;

/// One warpgroup's accumulators, as a CTA sends them to another with split-K or stream-K.
NARROWS_INLINE constexpr int partial_tile_bytes(int block_n) { return block_n * kWarpgroupM * 4; }

/// The swapped grouped epilogue stores this many tokens at a time, or twice as many with SwiGLU.
inline constexpr int kGroupedStoreTokens = 128;

/// See grouped/tile_queue.cuh.
inline constexpr int kTileQueueBytes = 64;

/// A stage's block scales are one for each token, and then up to this many for the weights.
inline constexpr int kMaxWeightScales = 8;

/// Enough for DRAM's latency, where it alone bounds a swapped tile.
inline constexpr int kShallowStages = 6;

/// What the heuristics choose.
struct TileConfig {
  /// As in CompiledTile. Unswapped kernels have only the TMA epilogue.
  int block_n = 16;
  bool swap_ab = true;
  /// 2 makes two CTAs each load half of their common B tile, and multicast it.
  int multicast = 1;
  /// CTAs that divide K, and reduce through distributed shared memory. Needs can_split_k.
  int split_k = 1;
  /// Whether all CTAs take equally many K blocks, across tiles. Needs can_stream_k, and excludes the two above.
  bool stream_k = false;
  /// 2 keeps a CTA within half of an SM's shared memory. Needs fits_two_ctas.
  int ctas_per_sm = 1;
  /// Unset launches the dependent kernels at once. Otherwise they launch when this many bytes of weights are left to
  /// load, so that their prefetch fills the gap between the two kernels.
  std::optional<int> pdl_lead_bytes = std::nullopt;
  /// If not zero, about this many bytes of weights are in flight over the whole GPU until the activations arrive.
  int prefetch_bytes = 0;
  /// Unset uses as many as fit. Unused ones keep their memory, so that no more CTAs land on an SM.
  std::optional<int> max_stages = std::nullopt;
};

/// Byte offsets into dynamic shared memory. The stages start at 0, each with its weights and then its tokens.
struct SharedLayout {
  int stages = 0;
  int stage_bytes = 0;
  int staging = 0;         // The epilogue's buffer.
  int staging_chunks = 0;  // For each warpgroup; 0 with the generic epilogue.
  int scales = 0;          // For each stage, its block scales or group scales.
  int scale_bytes = 0;
  int epilogue_scales = 0;
  int barriers = 0;
  int tile_queue = 0;  // Only in a grouped GEMM.
  int end = 0;
};

struct Plan {
  KernelId kernel;
  TileScheduler scheduler;
  SharedLayout shared;
  /// A CTA launches the dependent kernels after issuing this many K blocks of tokens, or all. 0 is at its start.
  int pdl_trigger = 0;
  /// One CTA's part of TileConfig::prefetch_bytes.
  int prefetch_bytes = 0;
};

/// Whether the TMA epilogue serves the call. It writes 16-bit floats, needs 16-byte aligned output rows, and corrects
/// for a zero point in int32.
bool can_store_by_tma(const GemmParams& params);

/// Unswapped kernels have only that epilogue, and read only square block scales.
bool allows_unswapped(const GemmParams& params);

SharedLayout arrange_shared(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile,
                            const TileScheduler& scheduler, const KernelConfig& config);

/// Nothing if the tile is not compiled, or does not fit the problem or the GPU.
std::optional<Plan> make_plan(const GemmParams& params, const cuda::DeviceProps& gpu, const TileConfig& tile);

/// The one that a cost model expects to be fastest. make_plan accepts it.
TileConfig choose_tile_config(const GemmParams& params, const cuda::DeviceProps& gpu);

/// How much of its weights the kernel before the GEMM should prefetch into L2.
int64_t choose_l2_prefetch_bytes(const GemmParams& params);

/// For tests and tuning: this thread's dense GEMMs use `tile`, until it is unset.
void force_tile_config(std::optional<TileConfig> tile);

}  // namespace narrows::gemm::sm90
