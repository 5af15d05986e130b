// The one Hopper kernel of all matrix products, and its launch. docs/hopper.md explains the design.
//
// A kind of operand plugs in as a Multiplier, and a division of the work as the Tile values that Block hands out.
#pragma once

#include <atomic>
#include <utility>

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/launch.h"
#include "gemm/sm90/loaders.cuh"
#include "gemm/sm90/stages.cuh"

namespace narrows::sm90 {

inline constexpr int kLoaderRegisters = 40;

/// Wide tiles take registers from the loaders, which works only for a whole warpgroup of them.
template <Variant kVariant>
inline constexpr bool kMovesRegisters = kVariant.sum_registers() >= 128;

template <Variant kVariant>
inline constexpr int kThreads = kConsumerThreads + (kMovesRegisters<kVariant> ? 4 : 3) * cuda::kWarpSize;

template <Variant kVariant>
__device__ __forceinline__ void prepare(const Block<kVariant>& block) {
  if (block.warp == kWeightWarp && block.lane < block.layout().stages) {
    block.stage_full(block.lane).init(kVariant.kind == GemmKind::kFp8Block ? 3 : 2);
    block.stage_free(block.lane).init(kConsumerWarps * block.tiles().pair);
    cuda::publish_barriers();
  } else if (block.warp == kFactorWarp && block.lane == 0) {
    block.factors_full().init(cuda::kWarpSize);
    block.factors_free().init(kConsumerWarps);
    block.patches_full().init(kConsumerWarps);
    cuda::publish_barriers();
  } else if (threadIdx.x == 0) {
    if constexpr (!kVariant.has_four_bit_weights()) cuda::prefetch_map(&block.arguments.weights);
    cuda::prefetch_map(&block.arguments.tokens);
    if (block.layout().staging_chunks > 0) cuda::prefetch_map(&block.arguments.results);
  }
  __syncthreads();
  if (block.tiles().cluster_size() > 1) cuda::meet_cluster();
}

template <Variant kVariant>
__device__ __forceinline__ void consume(const Block<kVariant>& block) {
  using Sum = typename Multiplier<kVariant>::Sum;
  // A consumer touches no global memory before a loader, which has waited for the previous kernel, signals it.
  StageReader<kVariant> reader(block);
  Epilogue<kVariant, Sum> epilogue(block);
  block.for_each_tile([&](const Tile& tile) {
    Sum sums[kVariant.width / 2] = {};
    Multiplier<kVariant>::add_slices(block, reader, tile, sums);
    epilogue.store(tile, sums);
  });
  epilogue.drain();
  __syncwarp();
  // The other block of a pair may still signal this one's barriers. A split has met since.
  if (block.tiles().pair > 1 && block.tiles().split == 1) cuda::meet_cluster();
}

/// nvcc cannot launch a kernel that has a struct among its template arguments.
template <GemmKind kKind, int kWidth, bool kTokensLeft>
__global__ void __maxnreg__((Variant{kKind, kWidth, kTokensLeft}.launch_registers()))
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Variant kVariant = {kKind, kWidth, kTokensLeft};
  extern __shared__ __align__(1024) uint8_t memory[];
  if (!arguments.plan.release_late) cuda::release_next_kernel();
  // The shuffle tells the compiler that a warp agrees on its number.
  const Block<kVariant> block{arguments,
                              memory,
                              static_cast<int>(__clusterIdx().x),
                              static_cast<int>(__clusterRelativeBlockRank()),
                              __shfl_sync(cuda::kAllLanes, static_cast<int>(threadIdx.x) / cuda::kWarpSize, 0),
                              static_cast<int>(threadIdx.x) % cuda::kWarpSize};
  prepare(block);
  if (block.warp < kConsumerWarps) {
    constexpr int kClaimed = (3 * kVariant.launch_registers() - kLoaderRegisters) / 16 * 8;
    if constexpr (kMovesRegisters<kVariant>) cuda::claim_registers<kClaimed>();
    consume(block);
  } else {
    if constexpr (kMovesRegisters<kVariant>) cuda::give_up_registers<kLoaderRegisters>();
    if (block.warp == kFactorWarp) {
      load_factors(block);
    } else if (block.warp == kWeightWarp) {
      if (cuda::elect_one()) load_weights(block);
    } else if (block.warp == kTokenWarp) {
      if (cuda::elect_one()) load_tokens(block);
    }
  }
}

inline Arguments make_arguments(const GemmParams& params, const Plan& plan) {
  Arguments arguments{.weights = {}, .tokens = {}, .results = {}, .params = params, .plan = plan};
  const int right_box = plan.variant.width / plan.tiles.pair;
  if (!plan.variant.has_four_bit_weights()) {
    arguments.weights = cuda::make_tensor_map({params.b.codes, 1, params.n, params.k, params.b.row_bytes},
                                              plan.variant.tokens_left ? right_box : kLeftLines);
  }
  arguments.tokens = cuda::make_tensor_map({params.a, 1, params.m, params.k, params.a_stride},
                                           plan.variant.tokens_left ? kLeftLines : right_box);
  if (plan.shared.staging_chunks > 0) {
    const cuda::MatrixInMemory results = {params.out, 2, params.m, params.n, 2 * params.n};
    const int lines = plan.shared.box_chunks * kChunkLines;
    arguments.results = plan.variant.tokens_left ? cuda::make_tensor_map(results, kWarpgroupLines, 2 * lines)
                                                 : cuda::make_tensor_map(results, lines);
  }
  return arguments;
}

template <Variant kVariant>
void launch_if_planned(const DeviceCall& call, const GemmParams& params, const Plan& plan) {
  if constexpr (kVariant.is_compiled()) {
    if (plan.variant != kVariant) return;
    constexpr auto kKernel = gemm_kernel<kVariant.kind, kVariant.width, kVariant.tokens_left>;
    static std::atomic<int> prepared_device = -1;
    if (prepared_device.load() != call.device().index) {
      cuda::check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, call.gpu().shared_bytes),
                  "raising a kernel's shared memory");
      prepared_device.store(call.device().index);
    }
    const int cluster_size = plan.tiles.cluster_size();
    const cuda::LaunchShape shape{int64_t{plan.tiles.clusters} * cluster_size, kThreads<kVariant>, plan.shared.end,
                                  cluster_size, true};
    cuda::launch(kKernel, shape, call.stream(), make_arguments(params, plan));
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
