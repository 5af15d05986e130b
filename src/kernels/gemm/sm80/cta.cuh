// A CTA's tiles, and each thread's place in them.
#pragma once

#include "cuda/accumulator_layout.h"
#include "cuda/registers.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm80/launch.h"

namespace narrows::gemm::sm80 {

/// This CTA's tile number `index`, in which `tokens` is always set. Past the last one, it has no tokens and no K
/// blocks.
__device__ __forceinline__ Tile own_tile(const Arguments& arguments, int index) {
  const TileScheduler& scheduler = arguments.plan.scheduler;
  const int cta = static_cast<int>(blockIdx.x);
  const int work = scheduler.work_of(cta, index);
  if (work < 0) return {};
  if (arguments.work.tiles != nullptr) {
    // L1 may hold the list of an earlier call.
    const uint2 words = __ldcg(reinterpret_cast<const uint2*>(arguments.work.tiles + scheduler.expert_tile_of(work)));
    const auto listed = bits_as<ExpertTile>(words);
    return listed.count == 0 ? Tile() : scheduler.tile(work, listed);
  }
  Tile tile = scheduler.part_of(work, cta);
  tile.tokens = min(static_cast<int>(arguments.params.m) - tile.token, scheduler.tile_tokens);
  return tile;
}

/// The row of the activations that holds one of the tile's tokens.
__device__ __forceinline__ int source_row(const Arguments& arguments, const Tile& tile, int token) {
  const int32_t* sources = arguments.work.sources;
  return sources == nullptr ? tile.token + token : __ldcg(sources + tile.token + token);
}

/// The first-level scales of one of the tile's channels, or of the last one that exists.
__device__ __forceinline__ const float* channel_scales(const Arguments& arguments, const Tile& tile, int channel) {
  const PackedMatrix b = offset_matrix(arguments.params.b, tile.expert * arguments.expert_bytes);
  const int row = min(tile.channel + channel, static_cast<int>(arguments.params.n) - 1);
  return b.scale + (row >> b.scale_row_shift) * b.scale_row_stride;
}

/// Of a 16-byte chunk in rows of kRowBytes. The swizzle spreads the same chunk of eight rows over all the banks.
__device__ __forceinline__ int swizzled_offset(int row, int chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

/// Keeps the compiler from computing `value` again in each K block.
__device__ __forceinline__ int opaque(int value) {
  cuda::make_opaque(value);
  return value;
}

/// The same where registers allow.
template <KernelConfig kConfig>
__device__ __forceinline__ int kept(int value) {
  return kConfig.has_spare_registers() ? opaque(value) : value;
}

template <KernelConfig kConfig>
struct WarpPlace {
  int warp;
  int lane;

  /// The shuffle tells the compiler that the warp index is uniform.
  __device__ __forceinline__ explicit WarpPlace(unsigned thread = threadIdx.x)
      : warp(__shfl_sync(cuda::kFullMask, static_cast<int>(thread / cuda::kWarpSize), 0)),
        lane(kept<kConfig>(static_cast<int>(thread % cuda::kWarpSize))) {}

  __device__ __forceinline__ int thread() const { return warp * cuda::kWarpSize + lane; }

  /// In the tile. Warps with the same tokens are neighbours, and so have different schedulers.
  __device__ __forceinline__ int first_channel() const {
    return warp % kConfig.channel_warps() * kConfig.warp_channels;
  }
  __device__ __forceinline__ int first_token() const {
    return kConfig.warp_tokens == kConfig.tokens ? 0 : warp / kConfig.channel_warps() * kConfig.warp_tokens;
  }

  /// Of accumulator number `index`. A thread's fragments lie by token, and within that by channel.
  __device__ __forceinline__ int channel(int index) const {
    return first_channel() + cuda::accumulator_row(index / 4 % kConfig.channel_fragments(), lane, index);
  }
  __device__ __forceinline__ int token(int index) const {
    return first_token() + index / 4 / kConfig.channel_fragments() * 8 + cuda::accumulator_column(lane, index % 4);
  }
};

}  // namespace narrows::gemm::sm80
