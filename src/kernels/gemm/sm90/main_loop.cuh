// The one Hopper kernel of all matrix products, and its launch. docs/hopper.md explains the design.
//
// A kind of operand plugs in as a Multiplier, and a division of the work as the Tile values that Block hands out.
#pragma once

#include <utility>

#include "cuda/launch.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/epilogue.cuh"
#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/loaders.cuh"
#include "kernels/gemm/sm90/split.cuh"
#include "kernels/gemm/sm90/stages.cuh"

namespace narrows::sm90 {

/// Gathering wants several addresses in flight. Beside four-bit weights, the consumers cannot spare the registers.
template <Variant kVariant>
inline constexpr int kLoaderRegisters = kVariant.adapts() && !kVariant.has_four_bit_weights() ? 56 : 40;

/// Wide tiles take registers from the loaders, which works only for a whole warpgroup of them.
template <Variant kVariant>
inline constexpr bool kMovesRegisters = kVariant.sum_registers() >= 128;

template <Variant kVariant>
inline constexpr int kThreads = kConsumerThreads +
                                (kMovesRegisters<kVariant> || kVariant.has_sender() ? 4 : 3) * cuda::kWarpSize;

/// The token warp, and the one that otherwise only fills the loaders' warpgroup.
template <Variant kVariant>
inline constexpr int kGatherWarps = kMovesRegisters<kVariant> && !kVariant.has_sender() ? 2 : 1;

template <Variant kVariant>
__device__ __forceinline__ void prepare(const Block<kVariant>& block) {
  if (cuda::elect_one()) {
    if (block.warp == kWeightWarp) {
      if constexpr (!kVariant.has_four_bit_weights()) cuda::prefetch_tensor_map(&block.arguments.weights.boxes);
    } else if (block.warp == kTokenWarp) {
      if (!block.gathers()) cuda::prefetch_tensor_map(&block.arguments.tokens.boxes);
      if (block.layout().staging_chunks > 0) cuda::prefetch_tensor_map(&block.arguments.results);
    } else if (block.warp == kFactorWarp) {
      block.factors_full().init(cuda::kWarpSize);
      block.factors_free().init(kConsumerWarps);
      block.shares_full().init(kConsumerWarps);
      if constexpr (kVariant.has_sender()) block.staging_free().init(1);
      cuda::fence_barrier_init();
    } else if (block.warp < kConsumerWarps) {
      // The lanes of a warp would initialize their barriers one after another, so the warps share them out.
      const int token_arrivals = block.gathers() ? kGatherWarps<kVariant> * cuda::kWarpSize : 1;
#pragma unroll 1
      for (int stage = block.warp; stage < block.layout().stages; stage += kConsumerWarps) {
        block.stage_full(stage).init(token_arrivals + (kVariant.kind == GemmKind::kFp8Block ? 2 : 1));
        block.stage_free(stage).init(kConsumerWarps * block.tiles().pair);
      }
      cuda::fence_barrier_init();
    }
  }
  __syncthreads();
  // The blocks of a split meet only before they join their sums.
  if (block.tiles().pair > 1) cuda::cluster_sync();
}

/// experts/loaders.cuh defines it.
template <Variant kVariant>
__device__ __forceinline__ void produce_groups(const Block<kVariant>& block);

template <Variant kVariant>
__device__ __forceinline__ void produce(const Block<kVariant>& block) {
  if constexpr (kVariant.grouped) {
    produce_groups(block);
  } else if (block.warp == kFactorWarp) {
    load_factors(block);
  } else if (block.warp == kWeightWarp) {
    if (cuda::elect_one()) load_weights(block);
  } else if (block.warp == kTokenWarp) {
    if (cuda::elect_one()) load_tokens(block);
  } else if (block.lends_stages()) {
    send_results(block);
  }
}

template <Variant kVariant>
__device__ __forceinline__ void multiply_tile(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                              const Tile& tile, uint32_t& parity) {
  using Sum = typename Multiplier<kVariant>::Sum;
  Sum sums[kVariant.width / 2] = {};
  if (block.is_half_empty(tile) && block.warp >= kConsumerWarps / 2) {
    for (int slice = 0; slice < tile.last_slice; ++slice) reader.release(reader.acquire());
  } else {
    Multiplier<kVariant>::add_slices(block, reader, tile, sums);
  }
  if constexpr (kVariant.can_split()) {
    if (block.tiles().split > 1 && !join_shares(block, tile, sums)) return;
  }
  Epilogue<kVariant, Sum>(block).store(reader, tile, sums, parity);
}

/// An adapting variant's stages do not depend on its width, so a narrower variant can multiply a small group from them.
template <Variant kVariant, size_t kIndex = 0>
__device__ __forceinline__ void multiply_narrowly(const Block<kVariant>& block, StageReader<kVariant>& reader,
                                                  const Tile& tile, uint32_t& parity) {
  if constexpr (kVariant.adapts() && kGroupWidth<kIndex> < kVariant.width) {
    if (tile.tokens > kGroupWidth<kIndex>) return multiply_narrowly<kVariant, kIndex + 1>(block, reader, tile, parity);
    const Block<Variant{kVariant.kind, kGroupWidth<kIndex>, false, true}> narrow{
        block.arguments, block.memory, block.cluster, block.rank, block.warp, block.lane};
    StageReader narrow_reader(narrow);
    narrow_reader.position = reader.position;
    multiply_tile(narrow, narrow_reader, tile, parity);
    reader.position = narrow_reader.position;
  } else {
    multiply_tile(block, reader, tile, parity);
  }
}

template <Variant kVariant>
__device__ __forceinline__ void consume(const Block<kVariant>& block) {
  // A consumer writes no global memory before a loader, which has waited for the previous kernel, signals it.
  StageReader<kVariant> reader(block);
  uint32_t parity = 0;
  block.for_each_tile([&](const Tile& tile)
                          __attribute__((always_inline)) { multiply_narrowly(block, reader, tile, parity); });
  Epilogue<kVariant, typename Multiplier<kVariant>::Sum>(block).drain();
  __syncwarp();
  // The other block of a pair may still signal this one's barriers. A split has met since.
  if (block.tiles().pair > 1 && block.tiles().split == 1) cuda::cluster_sync();
}

/// nvcc cannot launch a kernel that has a struct among its template arguments.
template <GemmKind kKind, int kWidth, bool kTokensLeft, bool kGrouped>
__global__ void __maxnreg__((Variant{kKind, kWidth, kTokensLeft}.launch_registers()))
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Variant kVariant = {kKind, kWidth, kTokensLeft, kGrouped};
  extern __shared__ __align__(1024) uint8_t memory[];
  if (!kGrouped && arguments.plan.release_after == 0) cuda::pdl_launch_dependents();
  // The shuffle tells the compiler that a warp agrees on its number.
  const Block<kVariant> block{arguments,
                              memory,
                              static_cast<int>(__clusterIdx().x),
                              static_cast<int>(__clusterRelativeBlockRank()),
                              __shfl_sync(cuda::kFullMask, static_cast<int>(threadIdx.x) / cuda::kWarpSize, 0),
                              static_cast<int>(threadIdx.x) % cuda::kWarpSize};
  prepare(block);
  if constexpr (kGrouped) {
    // In this order, so that later kernels find the groups ready.
    if (!arguments.experts.work.is_ready) cuda::pdl_wait();
    cuda::pdl_launch_dependents();
  }
  if (block.warp < kConsumerWarps) {
    constexpr int kClaimed = (3 * kVariant.launch_registers() - kLoaderRegisters<kVariant>) / 16 * 8;
    if constexpr (kMovesRegisters<kVariant>) cuda::warpgroup_reg_alloc<kClaimed>();
    consume(block);
  } else {
    if constexpr (kMovesRegisters<kVariant>) cuda::warpgroup_reg_dealloc<kLoaderRegisters<kVariant>>();
    produce(block);
  }
}

inline OperandMaps make_operand_maps(const cuda::MatrixInMemory& matrix, int box_lines) {
  OperandMaps maps = {cuda::make_tensor_map(matrix, static_cast<int>(smaller<int64_t>(box_lines, matrix.rows))), {}};
  const int rest = static_cast<int>(matrix.rows % box_lines);
  if (matrix.rows > box_lines && rest > 0) maps.last_box = cuda::make_tensor_map(matrix, rest);
  return maps;
}

inline Arguments make_arguments(const GemmParams& params, const Plan& plan) {
  Arguments arguments{.weights = {}, .tokens = {}, .results = {}, .params = params, .plan = plan};
  const int right_box = plan.variant.width / plan.tiles.pair;
  if (!plan.variant.has_four_bit_weights()) {
    arguments.weights = make_operand_maps({params.b.codes, 1, params.n, params.k, params.b.row_bytes},
                                          plan.variant.tokens_left ? right_box : kLeftLines);
  }
  arguments.tokens = make_operand_maps({params.a, 1, params.m, params.k, params.a_stride},
                                       plan.variant.tokens_left ? kLeftLines : right_box);
  if (plan.shared.staging_chunks > 0) {
    const cuda::MatrixInMemory results = {params.out, 2, params.m, params.n, 2 * params.n};
    const int lines = box_chunks(plan.variant) * kChunkLines;
    arguments.results = plan.variant.tokens_left ? cuda::make_tensor_map(results, kWarpgroupLines, 2 * lines)
                                                 : cuda::make_tensor_map(results, lines);
  }
  return arguments;
}

template <Variant kVariant>
void launch_variant(const DeviceCall& call, const Arguments& arguments) {
  const DenseTiles& tiles = arguments.plan.tiles;
  const cuda::LaunchConfig shape{int64_t{tiles.clusters} * tiles.cluster_size(), kThreads<kVariant>,
                                 arguments.plan.shared.end, tiles.cluster_size(), true};
  cuda::launch(gemm_kernel<kVariant.kind, kVariant.width, kVariant.tokens_left, kVariant.grouped>, shape, call.stream(),
               arguments);
}

template <Variant kVariant>
void launch_if_planned(const DeviceCall& call, const GemmParams& params, const Plan& plan) {
  if constexpr (kVariant.is_compiled()) {
    if (plan.variant == kVariant) launch_variant<kVariant>(call, make_arguments(params, plan));
  }
}

template <GemmKind kKind>
void launch(const DeviceCall& call, const GemmParams& params, const Plan& plan) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (launch_if_planned<Variant{kKind, kWidths[kIndex / 2], kIndex % 2 == 1}>(call, params, plan), ...);
  }
  (std::make_index_sequence<2 * kWidths.size()>());
}

}  // namespace narrows::sm90
