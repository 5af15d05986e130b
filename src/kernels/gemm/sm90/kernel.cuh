// The one Hopper kernel of all GEMMs, dense and grouped: persistent and warp-specialized, with TMA producers and two
// WGMMA consumer warpgroups. A weight format plugs in as a Mainloop. docs/design/hopper.md has a diagram.
#pragma once

#include <utility>

#include "cuda/launch.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/sm90/epilogue.cuh"
#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/producer.cuh"
#include "kernels/gemm/sm90/split_k.cuh"
#include "kernels/gemm/sm90/stream_k.cuh"
#include "runtime/device_call.h"

namespace narrows::gemm::sm90 {

/// A gathering producer keeps several addresses in flight. Consumers that convert weights can seldom spare it the
/// registers, and with two CTAs on an SM they need all that a dense GEMM's producers can do without.
constexpr int count_producer_registers(const KernelConfig& config) {
  if (!config.has_dynamic_n()) return config.fits_two_ctas() ? 32 : 40;
  return !config.traits.converts_weights || (config.traits.token_bytes == 2 && !config.fits_two_ctas()) ? 56 : 40;
}
template <KernelConfig kConfig>
inline constexpr int kProducerRegisters = count_producer_registers(kConfig);

/// Large accumulators, or many converted weights, take registers from the producers. setmaxnreg works on whole
/// warpgroups, so the producers then need a fourth warp.
template <KernelConfig kConfig>
inline constexpr bool kReallocatesRegisters = kConfig.accumulator_registers() >= 128 || kConfig.has_large_operands();

/// That warp also stores large tiles, and publishes stream-K's accumulators.
template <KernelConfig kConfig>
inline constexpr int kThreads =
    kConsumerThreads +
    (kReallocatesRegisters<kConfig> || kConfig.has_store_warp() || kConfig.can_stream_k() ? 4 : 3) * cuda::kWarpSize;

/// The token warp, and the fourth warp if it is not the store warp.
template <KernelConfig kConfig>
inline constexpr int kGatherWarps = kReallocatesRegisters<kConfig> && !kConfig.has_store_warp() ? 2 : 1;

/// Prefetches the tensor maps and initializes the barriers.
template <KernelConfig kConfig>
__device__ __forceinline__ void prologue(const Cta<kConfig>& cta) {
  if (cuda::elect_one()) {
    if (cta.warp == kWeightWarp) {
      if constexpr (!kConfig.traits.converts_weights) cuda::prefetch_tensor_map(&cta.arguments.weights.boxes);
    } else if (cta.warp == kTokenWarp) {
      if (!cta.gathers()) cuda::prefetch_tensor_map(&cta.arguments.tokens.boxes);
      if (cta.layout().staging_chunks > 0) cuda::prefetch_tensor_map(&cta.arguments.out);
    } else if (cta.warp == kScaleWarp) {
      cta.epilogue_scales_full().init(cuda::kWarpSize);
      cta.epilogue_scales_empty().init(kConsumerWarps);
      cta.partials_full().init(kConsumerWarps);
      if constexpr (kConfig.has_store_warp()) cta.staging_empty().init(1);
      if constexpr (kConfig.grouped) cta.tile_queue().init(kThreads<kConfig> / cuda::kWarpSize - 1);
      cuda::fence_barrier_init();
    } else if (cta.warp < kConsumerWarps) {
      // mbarrier.init serializes across a warp's lanes, so the stages are divided among warps.
      const int token_arrivals = cta.gathers() ? kGatherWarps<kConfig> * cuda::kWarpSize : 1;
#pragma unroll 1
      for (int stage = cta.warp; stage < cta.layout().stages; stage += kConsumerWarps) {
        cta.full_barrier(stage).init(token_arrivals + (kConfig.traits.block_scaled ? 2 : 1));
        cta.empty_barrier(stage).init(kConsumerWarps * cta.scheduler().multicast);
      }
      cuda::fence_barrier_init();
    }
  }
  __syncthreads();
  // Split-K alone needs no cluster_sync until its reduction.
  if (cta.scheduler().multicast > 1) cuda::cluster_sync();
}

/// grouped/producer.cuh defines it.
template <KernelConfig kConfig>
__device__ __forceinline__ void produce_grouped(const Cta<kConfig>& cta);

template <KernelConfig kConfig>
__device__ __forceinline__ void produce(const Cta<kConfig>& cta) {
  if constexpr (kConfig.grouped) {
    produce_grouped(cta);
  } else if (cta.warp == kScaleWarp) {
    load_epilogue_scales(cta);
  } else if (cta.warp == kWeightWarp) {
    if (cuda::elect_one()) load_weights(cta);
  } else if (cta.warp == kTokenWarp) {
    if (cuda::elect_one()) load_tokens(cta);
  } else {
    if constexpr (kConfig.can_stream_k()) {
      if (cta.scheduler().stream_k > 0) publish_stream_k(cta);
    }
    if (cta.stages_output_in_pipeline()) run_store_warp(cta);
  }
}

template <KernelConfig kConfig>
__device__ __forceinline__ void compute_tile(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                             const Tile& tile, uint32_t& tile_parity) {
  using Accum = typename Mainloop<kConfig>::Accum;
  Accum acc[kConfig.block_n / 2] = {};
  if (cta.is_half_empty(tile) && cta.warp >= kConsumerWarps / 2) {
    for (int k_block = 0; k_block < tile.k_end; ++k_block) pipeline.release(pipeline.wait());
  } else {
    Mainloop<kConfig>::run_k_loop(cta.rematerialized(), pipeline, tile, acc);
  }
  const Cta<kConfig> late = cta.rematerialized();
  if constexpr (kConfig.can_split_k()) {
    if (cta.scheduler().split_k > 1 && !reduce_split_k(late, tile, acc)) return;
  }
  if constexpr (kConfig.can_stream_k()) {
    if (cta.scheduler().stream_k > 0 && !reduce_stream_k(late, tile, acc)) return;
  }
  Epilogue<kConfig, Accum>(late).store(pipeline, tile, acc, tile_parity);
}

/// With a dynamic N the stages' layout does not depend on block_n, so a tile with few tokens runs the code of the
/// smallest config that covers them.
template <KernelConfig kConfig, int kN = kConfig.smallest_dynamic_n()>
__device__ __forceinline__ void dispatch_block_n(const Cta<kConfig>& cta, PipelineConsumer<kConfig>& pipeline,
                                                 const Tile& tile, uint32_t& tile_parity) {
  if constexpr (kConfig.has_dynamic_n() && kN < kConfig.block_n) {
    if (tile.tokens > kN) return dispatch_block_n<kConfig, kNextDynamicN<kN>>(cta, pipeline, tile, tile_parity);
    const Cta<kKernelConfig<kConfig.format, kN, true, true>> narrow{cta.arguments, cta.memory, cta.cluster,
                                                                    cta.rank,      cta.warp,   cta.lane};
    PipelineConsumer narrow_pipeline(narrow);
    narrow_pipeline.state = pipeline.state;
    compute_tile(narrow, narrow_pipeline, tile, tile_parity);
    pipeline.state = narrow_pipeline.state;
  } else {
    compute_tile(cta, pipeline, tile, tile_parity);
  }
}

template <KernelConfig kConfig>
__device__ __forceinline__ void consume(const Cta<kConfig>& cta) {
  // Consumers need no pdl_wait: they write global memory only after a signal from a producer that has waited.
  PipelineConsumer<kConfig> pipeline(cta);
  uint32_t tile_parity = 0;
  cta.for_each_tile([&](const Tile& tile)
                        __attribute__((always_inline)) { dispatch_block_n(cta, pipeline, tile, tile_parity); });
  Epilogue<kConfig, typename Mainloop<kConfig>::Accum>(cta).drain();
  __syncwarp();
  // The other CTA of a multicast may still arrive on this one's barriers. Split-K has synchronized since then.
  if (cta.scheduler().multicast > 1 && cta.scheduler().split_k == 1) cuda::cluster_sync();
}

/// nvcc cannot launch a kernel that has a struct among its template arguments.
template <WeightFormat kFormat, int kBlockN, bool kSwapAB, bool kGrouped>
__global__ void __maxnreg__((kKernelConfig<kFormat, kBlockN, kSwapAB, kGrouped>.registers))
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr KernelConfig kConfig = kKernelConfig<kFormat, kBlockN, kSwapAB, kGrouped>;
  extern __shared__ __align__(1024) uint8_t memory[];
  if (!kGrouped && arguments.plan.pdl_trigger == 0) cuda::pdl_launch_dependents();
  // The shuffle tells the compiler that the warp index is uniform.
  const Cta<kConfig> cta{arguments,
                         memory,
                         static_cast<int>(__clusterIdx().x),
                         static_cast<int>(__clusterRelativeBlockRank()),
                         __shfl_sync(cuda::kFullMask, static_cast<int>(threadIdx.x) / cuda::kWarpSize, 0),
                         static_cast<int>(threadIdx.x) % cuda::kWarpSize};
  prologue(cta);
  if constexpr (kGrouped) {
    // In this order, so that dependent kernels may read the tile list before their own pdl_wait.
    if (!arguments.grouped.work.is_ready) cuda::pdl_wait();
    cuda::pdl_launch_dependents();
  }
  if (cta.warp < kConsumerWarps) {
    constexpr int kConsumerRegisters = (3 * kConfig.registers - kProducerRegisters<kConfig>) / 16 * 8;
    if constexpr (kReallocatesRegisters<kConfig>) cuda::warpgroup_reg_alloc<kConsumerRegisters>();
    consume(cta);
  } else {
    if constexpr (kReallocatesRegisters<kConfig>) cuda::warpgroup_reg_dealloc<kProducerRegisters<kConfig>>();
    produce(cta);
  }
}

/// Instantiates the format's dense or grouped tiles, and launches the one that the plan names.
template <WeightFormat kFormat, bool kGrouped, size_t kIndex = 0>
void launch_planned(const DeviceCall& call, const Arguments& arguments) {
  constexpr std::span<const CompiledTile> kTiles = kGrouped ? kPolicy<kFormat>.grouped : kPolicy<kFormat>.dense;
  if constexpr (kIndex < kTiles.size()) {
    constexpr int kBlockN = kTiles[kIndex].block_n;
    constexpr bool kSwapAB = kTiles[kIndex].swap_ab;
    const Plan& plan = arguments.plan;
    if (plan.kernel != KernelId{kFormat, kBlockN, kSwapAB, kGrouped}) {
      return launch_planned<kFormat, kGrouped, kIndex + 1>(call, arguments);
    }
    const cuda::LaunchConfig config{.blocks = int64_t{plan.scheduler.clusters} * plan.scheduler.cluster_size(),
                                    .threads = kThreads<kKernelConfig<kFormat, kBlockN, kSwapAB, kGrouped>>,
                                    .shared_bytes = plan.shared.end,
                                    .cluster_size = plan.scheduler.cluster_size(),
                                    .max_shared_carveout = true};
    cuda::launch(gemm_kernel<kFormat, kBlockN, kSwapAB, kGrouped>, config, call.stream(), arguments);
  }
}

}  // namespace narrows::gemm::sm90
