// Cuts each expert's tokens into tiles, and lists those in the order in which the grouped GEMMs take them.
#pragma once

#include "cuda/scan.cuh"
#include "cuda/warp.cuh"
#include "ops/moe/experts/cuda/launch.h"

namespace narrows::moe {

/// Tiles are sorted by size, in classes of this many tokens.
inline constexpr int kSizeStep = 16;
/// An expert with up to so many tokens is light: DRAM bounds its tiles, where the tensor cores bound the others'. The
/// light tiles have the size classes up to kLightClasses.
inline constexpr int kLightTokens = 128;
inline constexpr int kLightClasses = kLightTokens / kSizeStep;
static_assert(gemm::kMaxTileTokens / kSizeStep + kLightClasses < cuda::kWarpSize);

/// An expert's tokens in the fewest tiles, of about the same size.
struct ExpertSplit {
  uint32_t tiles = 1;
  uint32_t size;
  uint32_t size_class;

  __device__ __forceinline__ ExpertSplit(uint32_t count, const ExpertTiling& tiling) : size(count) {
    if (count > tiling.capacity) {
      tiles = (count + tiling.capacity - 1) / tiling.capacity;
      size = (count + tiles - 1) / tiles;
    }
    const auto padded = [&](uint32_t tokens) { return (tokens + tiling.step - 1) & -tiling.step; };
    size = padded(size);
    // Unswapped, only an expert's last tile can be short.
    const uint32_t tokens = tiling.swap_ab ? size : padded(count - (tiles - 1) * size);
    size_class = tokens / kSizeStep + (count > kLightTokens ? kLightClasses : 0);
  }
};

/// Each expert's first row and number of rows.
struct ExpertRows {
  int experts;
  const uint32_t* first;
  const uint32_t* count;
};

/// The largest tiles come first, so that the persistent CTAs finish together, unless gemm::Interleaving mixes them.
/// An expert's tiles stay close, and share its weights in L2. All threads of a CTA call this, with 32 zeroed counters
/// in shared memory.
__device__ __forceinline__ void list_tiles(const Dispatch& dispatch, const ExpertRows& rows, uint32_t* by_size) {
  const ExpertTiling& tiling = dispatch.tiling;
  const auto for_each_expert = [&](auto body) {
    for (unsigned expert = threadIdx.x; expert < rows.experts; expert += blockDim.x) {
      if (rows.count[expert] > 0) body(expert, ExpertSplit(rows.count[expert], tiling));
    }
  };
  // by_size[s] first counts the tiles of class s, then those of larger ones, and so hands out places.
  for_each_expert([&](unsigned, ExpertSplit split) { atomicAdd(by_size + split.size_class, split.tiles); });
  __syncthreads();
  __shared__ gemm::Interleaving interleaving;
  if (threadIdx.x < cuda::kWarpSize) {
    const uint32_t no_larger = cuda::warp_inclusive_sum(by_size[threadIdx.x]);
    const uint32_t all = __shfl_sync(cuda::kFullMask, no_larger, cuda::kWarpSize - 1);
    by_size[threadIdx.x] = all - no_larger;
    if (threadIdx.x == kLightClasses) interleaving = {all - no_larger, tiling.is_dynamic ? no_larger : 0};
    if (threadIdx.x < kGemms) dispatch.claimed[threadIdx.x] = 0;
  }
  __syncthreads();
  for_each_expert([&](unsigned expert, ExpertSplit split) {
    uint32_t place = atomicAdd(by_size + split.size_class, split.tiles);
    for (uint32_t done = 0; done < rows.count[expert]; done += split.size) {
      dispatch.tiles[interleaving(place++)] = {static_cast<int32_t>(rows.first[expert] + done),
                                               min(split.size, rows.count[expert] - done), expert, split.tiles > 1};
    }
  });
  for (int tile = by_size[0] + threadIdx.x; tile < tiling.tiles; tile += blockDim.x) dispatch.tiles[tile] = {};
}

}  // namespace narrows::moe
