// What the warps of one CTA share: the kernel's arguments, the warps' roles, and the layout of shared memory.
#pragma once

#include "cuda/accumulator_layout.h"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/cuda/stream_k.h"
#include "kernels/gemm/grouped_params.h"
#include "kernels/gemm/sm90/grouped/tile_queue.cuh"
#include "kernels/gemm/sm90/plan.h"

namespace narrows::gemm::sm90 {

/// Two consumer warpgroups come first, then the three producer warps, and then the store warp.
inline constexpr int kConsumerThreads = kConsumerWarps * cuda::kWarpSize;
inline constexpr int kWeightWarp = kConsumerWarps;
inline constexpr int kTokenWarp = kConsumerWarps + 1;
inline constexpr int kScaleWarp = kConsumerWarps + 2;
inline constexpr int kStoreWarp = kConsumerWarps + 3;

/// Those that end in a digit belong to that consumer warpgroup.
enum class NamedBarrier { kEpilogue0 = 1, kEpilogue1, kPingPong0, kPingPong1, kFirstSubtile };

struct GroupedArguments {
  GroupedWork work;
  int64_t expert_bytes = 0;
  int box_tokens = 0;  // A stage takes as many TMA boxes as its tile needs.
};

/// TMA is several times slower on an out-of-bounds row than on one that it has to read. So the last box has a shorter
/// tensor map, and the rest of its stage keeps stale data, which affects only results that are never stored.
struct OperandMaps {
  CUtensorMap boxes;
  CUtensorMap last_box;  // Only if it is shorter than the first.
};

struct Arguments {
  OperandMaps weights;  // Unused for weights in fragment order, whose tiles are contiguous.
  OperandMaps tokens;
  CUtensorMap out;  // Unused by the generic epilogue.
  GemmParams params;
  Plan plan;
  GroupedArguments grouped = {};
  StreamKWorkspace stream_k = {};
};

/// Four consecutive accumulators, as they move through shared memory.
template <class Accum>
__device__ __forceinline__ uint4 as_uint4(const Accum* acc) {
  return {bits_as<uint32_t>(acc[0]), bits_as<uint32_t>(acc[1]), bits_as<uint32_t>(acc[2]), bits_as<uint32_t>(acc[3])};
}

/// What the epilogue applies to one tile. Out-of-bounds entries repeat the last channel or token.
template <KernelConfig kConfig>
struct alignas(16) EpilogueScales {
  float channel_scale[kConfig.channels()];
  float bias[kConfig.channels()];
  int32_t zero_point_term[kConfig.channels()];
  float token_scale[kConfig.tokens()];
};

template <KernelConfig kConfig>
struct Cta {
  static constexpr int kWeightBytes = kConfig.channels() * kConfig.weight_row_bytes();
  static constexpr int kTokenBytes = kConfig.tokens() * kConfig.token_row_bytes();

  const Arguments& arguments;
  uint8_t* memory;
  int cluster;
  int rank;
  int warp;
  int lane;

  __device__ const GemmParams& params() const { return arguments.params; }
  __device__ const TileScheduler& scheduler() const { return arguments.plan.scheduler; }
  __device__ const SharedLayout& layout() const { return arguments.plan.shared; }

  /// The same, but what is derived from the thread's place is computed again, and not kept in registers between tiles.
  __device__ __forceinline__ Cta rematerialized() const {
    Cta copy = *this;
    if constexpr (kConfig.has_large_operands()) cuda::make_opaque(copy.lane);
    if constexpr (kConfig.can_stream_k()) {
      unsigned thread = threadIdx.x;
      cuda::make_opaque(thread);
      copy.warp = __shfl_sync(cuda::kFullMask, static_cast<int>(thread / cuda::kWarpSize), 0);
    }
    return copy;
  }

  /// The persistent loop. In a grouped GEMM, every warp but the weight warp must call it, with all its lanes.
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    if constexpr (kConfig.grouped) {
      tile_queue().read_each(body);
    } else {
      scheduler().template for_each_tile<kConfig.can_stream_k()>(cluster, rank, body);
    }
  }

  __device__ TileQueue tile_queue() const { return {scheduler(), memory + layout().tile_queue, lane}; }

  __device__ __forceinline__ decltype(auto) matrix(const Tile& tile) const {
    if constexpr (kConfig.grouped) {
      return offset_matrix(params().b, tile.expert * arguments.grouped.expert_bytes);
    } else {
      return (params().b);
    }
  }

  __device__ bool is_gated() const { return kConfig.can_fuse_swiglu() && arguments.grouped.work.is_gated(); }
  __device__ bool quantizes_output() const { return !kConfig.swap_ab && is_gated(); }
  __device__ bool gathers() const { return kConfig.grouped && arguments.grouped.work.sources != nullptr; }

  /// False if stream-K leaves the tile's last K blocks, and so its epilogue, to another CTA.
  __device__ bool finishes(const Tile& tile) const {
    return !kConfig.can_stream_k() || scheduler().stream_k == 0 || tile.k_end == scheduler().k_blocks;
  }

  /// Whether the producers skip one stage after each finished tile, which then holds its output. See store_warp.cuh.
  __device__ bool stages_output_in_pipeline() const {
    if ((kConfig.can_split_k() && scheduler().split_k > 1) || quantizes_output()) return false;
    return kConfig.has_store_warp() && (!kConfig.swap_ab || layout().staging_chunks > 0);
  }

  /// The weight row at `offset` in the tile. SwiGLU needs each gate and its up projection in one thread: in operand A
  /// they alternate every 8 rows, and in operand B each fills half of the tile.
  __device__ int weight_row(const Tile& tile, int offset) const {
    if (!is_gated()) return tile.channel + offset;
    constexpr unsigned kRun = kConfig.swap_ab ? 8 : kConfig.block_n / 2;
    const int ups = offset & kRun ? static_cast<int>(params().n >> 1) : 0;
    return (tile.channel >> 1) + offset / (2 * kRun) * kRun + offset % kRun + ups;
  }

  /// What the epilogue multiplies a weight row's accumulators by.
  __device__ float channel_scale(const Tile& tile, int row) const {
    const float scale = matrix(tile).scale_at(row);
    return kConfig.output_exponent == 0 ? scale : scale * power_of_two(kConfig.output_exponent);
  }

  /// A token's row in the activations.
  __device__ int source_of(int token) const {
    return gathers() ? __ldcg(arguments.grouped.work.sources + token) : token;
  }

  /// The tile must not store tokens from this one on.
  __device__ int token_end(const Tile& tile) const {
    return kConfig.grouped ? tile.token + tile.tokens : static_cast<int>(params().m);
  }

  /// Whether an expert's tile leaves the second warpgroup without tokens.
  __device__ bool is_half_empty(const Tile& tile) const {
    return kConfig.grouped && !kConfig.swap_ab && tile.tokens <= kWarpgroupM;
  }

  /// The rank of the first of the CTAs that this one multicasts with.
  __device__ int multicast_rank() const { return rank & -scheduler().multicast; }
  /// For a consumer: the coordinates of its first accumulator. Its second row is 8 further on.
  __device__ int acc_row() const { return cuda::accumulator_row(warp, lane); }
  __device__ int acc_column() const { return cuda::accumulator_column(lane); }

  __device__ int stage_tokens() const { return kConfig.has_dynamic_n() ? scheduler().tile_tokens : kConfig.tokens(); }
  __device__ int stage_bytes() const {
    return kConfig.has_dynamic_n() ? layout().stage_bytes : kWeightBytes + kTokenBytes;
  }
  /// From a stage's first box of tokens to its second.
  __device__ int token_box_bytes() const { return stage_tokens() * kBlockK; }
  __device__ uint8_t* weights(int stage) const { return memory + stage * stage_bytes(); }
  __device__ uint8_t* tokens(int stage) const { return weights(stage) + kWeightBytes; }
  __device__ uint8_t* scales(int stage) const { return memory + layout().scales + stage * layout().scale_bytes; }
  __device__ EpilogueScales<kConfig>& epilogue_scales() const {
    return *reinterpret_cast<EpilogueScales<kConfig>*>(memory + layout().epilogue_scales);
  }

  __device__ cuda::Mbarrier epilogue_scales_full() const { return {cuda::shared_address(memory) + layout().barriers}; }
  __device__ cuda::Mbarrier epilogue_scales_empty() const { return epilogue_scales_full()[1]; }
  __device__ cuda::Mbarrier partials_full() const { return epilogue_scales_full()[2]; }
  __device__ cuda::Mbarrier staging_empty() const { return epilogue_scales_full()[3]; }
  /// Each stage's empty barrier follows its full barrier.
  __device__ cuda::Mbarrier full_barrier(int stage) const { return epilogue_scales_full()[4 + 2 * stage]; }
  __device__ cuda::Mbarrier empty_barrier(int stage) const { return full_barrier(stage)[1]; }
};

}  // namespace narrows::gemm::sm90
