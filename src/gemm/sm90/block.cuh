// What the warps of one block share: the kernel's arguments, and the map of shared memory.
#pragma once

#include "cuda/sync.cuh"
#include "cuda/tma.cuh"
#include "gemm/sm90/plan.h"

namespace narrows::sm90 {

/// After the consumers come the three warps of loaders.cuh.
inline constexpr int kConsumerThreads = kConsumerWarps * cuda::kWarpSize;
inline constexpr int kWeightWarp = kConsumerWarps;
inline constexpr int kTokenWarp = kConsumerWarps + 1;
inline constexpr int kFactorWarp = kConsumerWarps + 2;
inline constexpr int kWarpgroupLines = kLeftLines / 2;

struct Arguments {
  CUtensorMap weights;  // Unused for four-bit weights, whose tiles are contiguous.
  CUtensorMap tokens;
  CUtensorMap results;  // Unused without staging.
  GemmParams params;
  Plan plan;
};

/// What turns a tile's sums into results. Entries past the edge of the product repeat the last row or token.
template <Variant kVariant>
struct alignas(16) Factors {
  float row_scale[kVariant.rows()];
  float bias[kVariant.rows()];
  int32_t zero_point_term[kVariant.rows()];
  float token_scale[kVariant.tokens()];
};

template <Variant kVariant>
struct Block {
  static constexpr int kWeightBytes = kVariant.rows() * kSliceColumns / (kVariant.has_four_bit_weights() ? 2 : 1);
  static constexpr int kTokenBytes = kVariant.tokens() * kSliceColumns;
  static constexpr int kStageBytes = kWeightBytes + kTokenBytes;

  const Arguments& arguments;
  uint8_t* memory;
  int cluster;
  int rank;
  int warp;
  int lane;

  __device__ const GemmParams& params() const { return arguments.params; }
  __device__ const DenseTiles& tiles() const { return arguments.plan.tiles; }
  __device__ const SharedLayout& layout() const { return arguments.plan.shared; }

  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    for (int job = cluster; job < tiles().jobs(); job += tiles().clusters) body(tiles().tile(job, rank));
  }

  /// The first rank of this block's pair.
  __device__ int pair_rank() const { return rank & -tiles().pair; }
  /// For a consumer: the first of its two left lines in the tile, which are 8 apart, and the first of its right lines.
  __device__ int own_left() const { return warp * 16 + lane / 4; }
  __device__ int own_right() const { return lane % 4 * 2; }

  __device__ uint8_t* weights(int stage) const { return memory + stage * kStageBytes; }
  __device__ uint8_t* tokens(int stage) const { return weights(stage) + kWeightBytes; }
  __device__ uint8_t* scales(int stage) const { return memory + layout().scales + stage * layout().scale_bytes; }
  __device__ Factors<kVariant>& factors() const {
    return *reinterpret_cast<Factors<kVariant>*>(memory + layout().factors);
  }

  __device__ cuda::Barrier factors_full() const { return {cuda::shared_address(memory) + layout().barriers}; }
  __device__ cuda::Barrier factors_free() const { return factors_full()[1]; }
  __device__ cuda::Barrier patches_full() const { return factors_full()[2]; }
  __device__ cuda::Barrier stage_full(int stage) const { return factors_full()[4 + 2 * stage]; }
  __device__ cuda::Barrier stage_free(int stage) const { return stage_full(stage)[1]; }
};

}  // namespace narrows::sm90
