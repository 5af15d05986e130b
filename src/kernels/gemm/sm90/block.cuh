// What the warps of one block share: the kernel's arguments, and the map of shared memory.
#pragma once

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/experts.h"
#include "kernels/gemm/sm90/plan.h"

namespace narrows::sm90 {

/// After the consumers come the three warps of loaders.cuh, and that of sender.cuh.
inline constexpr int kConsumerThreads = kConsumerWarps * cuda::kWarpSize;
inline constexpr int kWeightWarp = kConsumerWarps;
inline constexpr int kTokenWarp = kConsumerWarps + 1;
inline constexpr int kFactorWarp = kConsumerWarps + 2;
inline constexpr int kSenderWarp = kConsumerWarps + 3;

struct ExpertArguments {
  GroupedWork work;
  int64_t expert_bytes = 0;
  int box_tokens = 0;  // A stage takes as many boxes as its group needs.
};

/// The copy engine is several times as slow over a line past the end of a matrix as over one that it has to read. So no
/// box reaches there, and the rest of a stage keeps what it held. Only results that nobody stores depend on that.
struct OperandMaps {
  CUtensorMap boxes;
  CUtensorMap last_box;  // Only if it is shorter than the first.
};

struct Arguments {
  OperandMaps weights;  // Unused for four-bit weights, whose tiles are contiguous.
  OperandMaps tokens;
  CUtensorMap results;  // Unused without staging.
  GemmParams params;
  Plan plan;
  ExpertArguments experts = {};  // For a grouped variant only.
};

/// Four consecutive sums of a thread, as they move through shared memory.
template <class Sum>
__device__ __forceinline__ uint4 four_sums(const Sum* sums) {
  return {bits_as<uint32_t>(sums[0]), bits_as<uint32_t>(sums[1]), bits_as<uint32_t>(sums[2]),
          bits_as<uint32_t>(sums[3])};
}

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
    if constexpr (kVariant.grouped) {
      // Each lane fetches the group of one job in 32, so whole warps come here.
      uint2 fetched = {};
      for (int job = cluster, turn = 0;; job += tiles().clusters, turn = (turn + 1) & (cuda::kWarpSize - 1)) {
        if (turn == 0) fetched = fetch_group(job + lane * tiles().clusters);
        const uint2 words = {__shfl_sync(cuda::kFullMask, fetched.x, turn),
                             __shfl_sync(cuda::kFullMask, fetched.y, turn)};
        const Tile tile = tiles().tile(job, bits_as<TokenGroup>(words));
        if (tile.tokens == 0) break;
        __builtin_assume(tile.last_slice > 0);
        body(tile);
      }
    } else {
      for (int job = cluster; job < tiles().jobs(); job += tiles().clusters) body(tiles().tile(job, rank));
    }
  }

  __device__ __forceinline__ uint2 fetch_group(int job) const {
    const auto* groups = reinterpret_cast<const uint2*>(arguments.experts.work.groups);
    return job < tiles().jobs() ? __ldcg(groups + tiles().group_of(job)) : uint2{};
  }

  __device__ __forceinline__ decltype(auto) matrix(const Tile& tile) const {
    if constexpr (kVariant.grouped) {
      return later_matrix(params().b, tile.expert * arguments.experts.expert_bytes);
    } else {
      return (params().b);
    }
  }

  __device__ bool is_gated() const { return kVariant.can_gate() && arguments.experts.work.is_gated(); }
  __device__ bool writes_codes() const { return kVariant.tokens_left && is_gated(); }
  __device__ bool gathers() const { return kVariant.grouped && arguments.experts.work.sources != nullptr; }

  /// Whether the loaders leave a stage empty after each tile, for its results.
  __device__ bool lends_stages() const {
    if ((kVariant.can_split() && tiles().split > 1) || writes_codes()) return false;
    return kVariant.has_sender() && (kVariant.tokens_left || layout().staging_chunks > 0);
  }

  /// The row of the matrix at a place of the tile. A thread gets gates and their up projections if those alternate in
  /// eights on the left, or fill a half each on the right.
  __device__ int weight_row(const Tile& tile, int place) const {
    if (!is_gated()) return tile.row + place;
    constexpr unsigned kRun = kVariant.tokens_left ? kVariant.width / 2 : 8;
    const int ups = place & kRun ? static_cast<int>(params().n >> 1) : 0;
    return (tile.row >> 1) + place / (2 * kRun) * kRun + place % kRun + ups;
  }

  /// A token's row in the activations.
  __device__ int source_of(int token) const {
    return gathers() ? __ldcg(arguments.experts.work.sources + token) : token;
  }

  /// Tokens from this one on are not the tile's to store.
  __device__ int token_end(const Tile& tile) const {
    return kVariant.grouped ? tile.token + tile.tokens : static_cast<int>(params().m);
  }

  /// Whether a group leaves the second warpgroup without tokens.
  __device__ bool is_half_empty(const Tile& tile) const {
    return kVariant.grouped && kVariant.tokens_left && tile.tokens <= kWarpgroupLines;
  }

  /// The first rank of this block's pair.
  __device__ int pair_rank() const { return rank & -tiles().pair; }
  /// For a consumer: the first of its two left lines in the tile, which are 8 apart, and the first of its right lines.
  __device__ int own_left() const { return warp * 16 + lane / 4; }
  __device__ int own_right() const { return lane % 4 * 2; }

  __device__ int stage_tokens() const { return kVariant.adapts() ? tiles().tile_tokens : kVariant.tokens(); }
  __device__ int stage_bytes() const { return kVariant.adapts() ? layout().stage_bytes : kWeightBytes + kTokenBytes; }
  __device__ uint8_t* weights(int stage) const { return memory + stage * stage_bytes(); }
  __device__ uint8_t* tokens(int stage) const { return weights(stage) + kWeightBytes; }
  __device__ uint8_t* scales(int stage) const { return memory + layout().scales + stage * layout().scale_bytes; }
  __device__ Factors<kVariant>& factors() const {
    return *reinterpret_cast<Factors<kVariant>*>(memory + layout().factors);
  }

  __device__ cuda::Mbarrier factors_full() const { return {cuda::shared_address(memory) + layout().barriers}; }
  __device__ cuda::Mbarrier factors_free() const { return factors_full()[1]; }
  __device__ cuda::Mbarrier shares_full() const { return factors_full()[2]; }
  __device__ cuda::Mbarrier staging_free() const { return factors_full()[3]; }
  __device__ cuda::Mbarrier stage_full(int stage) const { return factors_full()[4 + 2 * stage]; }
  __device__ cuda::Mbarrier stage_free(int stage) const { return stage_full(stage)[1]; }
};

}  // namespace narrows::sm90
