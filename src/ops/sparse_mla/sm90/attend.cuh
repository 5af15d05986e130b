// The attention kernel and its launch. docs/ops/sparse-mla.md explains the design.
//
// Warpgroup 0 scores the tiles, and the next one or two sum them. The other warps load them, but for the scout.
#pragma once

#include <atomic>
#include <type_traits>

#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/named_barrier.cuh"
#include "cuda/registers.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/warp_specialization.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wgmma_f16.cuh"
#include "ops/sparse_mla/sm90/loader.cuh"
#include "ops/sparse_mla/sm90/narrow.cuh"
#include "ops/sparse_mla/sm90/scout.cuh"
#include "ops/sparse_mla/sm90/wide.cuh"

namespace narrows::mla_sm90 {

inline constexpr int kWarpgroups = 4;
inline constexpr int kScoutWarp = 12;
/// The loaders keep the registers that every thread starts with, and the summers take theirs from the scorers.
inline constexpr int kStartRegisters = 128;
inline constexpr int kExtraRegisters = 32;
inline constexpr int kStepsPerBox = kBoxDims / cuda::kWgmmaF16K;

template <class Variant>
using Scorer = std::conditional_t<Variant::kHeads == kWideHeads, WideScorer<Variant::kType>,
                                  NarrowScorer<Variant::kType, Variant::kHeads>>;
template <class Variant>
using Summer = std::conditional_t<Variant::kHeads == kWideHeads, WideSummer<Variant::kType>,
                                  NarrowSummer<Variant::kType, Variant::kHeads>>;

/// Heads past a row's last are those of the next row, or zeros. Nothing of theirs is stored.
template <int kHeads>
__device__ __forceinline__ void request_queries(const Arguments& arguments, int line) {
  constexpr int kBytes = kHeads * kBoxRowBytes;
  const int boxes = arguments.params.work.dims / kBoxDims;
  const int warp = __shfl_sync(kFullMask, warp_in_group(), 0);
  if (cuda::elect_one()) {
    if (warp == 0) queries_loaded().arrive_and_expect_tx(boxes * kBytes);
#pragma unroll 1
    for (int box = warp; box < boxes; box += 4) {
      cuda::tma_load(queries_address() + box * kBytes, {&arguments.queries, line, box * kBoxDims}, queries_loaded(),
                     cuda::CacheHint::kEvictFirst);
    }
  }
  __syncwarp();
}

/// Only starts the product.
template <class Variant>
__device__ __forceinline__ void multiply_keys(typename Scorer<Variant>::Scores& scores, Tile tile, uint32_t stage,
                                              bool has_tail) {
  const auto multiply_box = [&](int box) {
#pragma unroll
    for (int step = 0; step < kStepsPerBox; ++step) {
      Scorer<Variant>::multiply(scores, {queries_address(), Variant::kHeads * kBoxRowBytes, box},
                                {stage, kBoxBytes, box}, step, box + step > 0);
    }
  };
  const auto multiply_part = [&](Phase filled, auto takes) {
    tile.wait(filled);
    cuda::fence_proxy_async();  // On the loaders' behalf: there it would wait for their next loads.
    cuda::wgmma_fence();
#pragma unroll
    for (int box = 0; box < kValueBoxes; ++box) {
      if (takes(box)) multiply_box(box);
    }
    cuda::wgmma_commit();
  };
  if constexpr (Variant::kInParts) multiply_part(Phase::kEarlyFilled, [](int box) { return is_early(box); });
  multiply_part(Phase::kFilled, [](int box) { return !Variant::kInParts || !is_early(box); });
  if (has_tail) {
    cuda::wgmma_fence();
    multiply_box(kValueBoxes);
    cuda::wgmma_commit();
  }
}

template <class Variant>
inline constexpr int kHandoverThreads = (1 + Summer<Variant>::kWarpgroups) * kWarpgroupSize;

/// Turns each tile into softmax weights. The next note is read while the tensor cores are busy.
template <class Variant>
__device__ __forceinline__ void score_tiles(const Arguments& arguments) {
  Scorer<Variant> scorer;
  float sink = 0;
  uint32_t query_parity = 0;
  Tile tile;
  TileHeader header = tile.read_header();
  if (!header.kind.has(TileKind::kStop)) request_queries<Variant::kHeads>(arguments, tile.note().job.line);
  while (!header.kind.has(TileKind::kStop)) {
    Note& note = tile.note();
    if (header.kind.has(TileKind::kFirst)) {
      scorer = {};
      sink = fetch_sink(arguments, note.job, scorer.concluded_head());
      queries_loaded().wait(query_parity);
      query_parity ^= 1;
    }
    typename decltype(scorer)::Scores scores = {};
    multiply_keys<Variant>(scores, tile, header.stage, arguments.params.work.dims > kMlaValueDims);
    if constexpr (Variant::kInParts) tile.report(Phase::kScored);
    const Tile next{tile.number + 1};
    const TileHeader next_header = next.read_header();
    cuda::wgmma_wait<0>();
    cuda::fence_operand(scores);
    if (next_header.kind.has(TileKind::kFirst)) {
      cuda::named_barrier_sync<3>(kWarpgroupSize);
      request_queries<Variant::kHeads>(arguments, next.note().job.line);
    }
    const TileScale scale(arguments.params.softmax_scale, header.kind);
    scorer.weigh(scores, header.valid, scale, note, weights_address<Variant::kHeads>(arguments, header.stage));
    cuda::fence_proxy_async();
    if (header.kind.has(TileKind::kLast)) scorer.conclude(arguments, note, sink);
    __syncwarp();
    cuda::named_barrier_arrive(tile.handover(), kHandoverThreads<Variant>);
    tile = next, header = next_header;
  }
}

/// Adds up the weighted values, and stores each job's results.
template <class Variant>
__device__ __forceinline__ void sum_tiles(const Arguments& arguments, int warpgroup) {
  Summer<Variant> summer(warpgroup);
  for (Tile tile;; ++tile.number) {
    const Note& note = tile.note();
    const TileHeader header = tile.read_header();
    if (header.kind.has(TileKind::kStop)) return;
    const bool first = header.kind.has(TileKind::kFirst);
    cuda::named_barrier_sync(tile.handover(), kHandoverThreads<Variant>);
    if (!first) summer.rescale(summer.read(note.rescale));
    summer.pin();
    const cuda::SharedOperand weights{weights_address<Variant::kHeads>(arguments, header.stage)};
    if constexpr (Variant::kPaired) {
      summer.multiply(weights, header.stage, !first, 0);
      summer.multiply(weights, header.stage, !first, 1);
    } else if constexpr (Variant::kInParts) {
      summer.multiply(weights, header.stage, !first, 0);
      cuda::wgmma_wait<0>();
      tile.report(Phase::kEarlyDone);
      // The next tile's softmax needs other work for the tensor cores to hide behind, so the rest waits for its scores.
      // Tiles that are decoded come too late for that.
      if (header.kind.encoding() == CacheEncoding::kPlain && !header.kind.has(TileKind::kLast)) {
        Tile{tile.number + 1}.wait(Phase::kScored);
      }
      summer.multiply(weights, header.stage, !first, 1);
    } else {
      summer.multiply(weights, header.stage, !first);
    }
    const Job job = note.job;
    const auto factors = summer.read(note.normalize);
    cuda::wgmma_wait<0>();
    summer.pin();
    Variant::kPaired ? tile.report_to_pair(Phase::kDone) : tile.report(Phase::kDone);
    if (!header.kind.has(TileKind::kLast)) continue;
    if (job.has_whole_row()) {
      summer.store_results(arguments.params.out + int64_t{job.line} * kMlaValueDims, job.heads, factors);
    } else {
      summer.store_partials(arguments.partials.out + partial_line(arguments, job) * kMlaValueDims, job.heads, factors);
    }
    __syncwarp();
  }
}

template <class Variant>
__device__ __forceinline__ void prepare(const Arguments& arguments, int warp, int summer_warps) {
  if (warp < kNotes && cuda::elect_one()) {
    const Tile tile{static_cast<uint32_t>(warp)};
    tile.barrier(Phase::kNoted).init(1);
    tile.barrier(Phase::kFilled).init(kLoaderArrivals<Variant>);
    tile.barrier(Phase::kDone).init(Variant::kPaired ? 2 * summer_warps : summer_warps);
    tile.barrier(Phase::kEarlyFilled).init(kLoaderArrivals<Variant>);
    tile.barrier(Phase::kScored).init(4);
    tile.barrier(Phase::kEarlyDone).init(summer_warps);
    if (Variant::kPaired) cuda::fence_barrier_init();
  } else if (warp == kNotes && cuda::elect_one()) {
    cuda::prefetch_tensor_map(&arguments.queries);
    queries_loaded().init(1);
    cuda::fence_barrier_init();
  }
  __syncthreads();
  if (Variant::kPaired) cuda::cluster_sync();
}

template <class Variant>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroupSize, 1)
    attend_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kSummers = Summer<Variant>::kWarpgroups;
  constexpr int kFirstLoader = 4 * (1 + kSummers);
  constexpr int kLoaders = 4 * kWarpgroups - kFirstLoader - 1;
  cuda::pdl_launch_dependents();
  const int warp = __shfl_sync(kFullMask, static_cast<int>(threadIdx.x / kWarpSize), 0);
  prepare<Variant>(arguments, warp, 4 * kSummers);
  if (warp < 4) {
    cuda::warpgroup_reg_dealloc<kStartRegisters - kSummers * kExtraRegisters>();
    score_tiles<Variant>(arguments);
  } else if (warp < kFirstLoader) {
    cuda::warpgroup_reg_alloc<kStartRegisters + kExtraRegisters>();
    sum_tiles<Variant>(arguments, warp / 4 - 1);
  } else if (warp == kScoutWarp) {
    Scout(arguments).run();
  } else {
    Loader<Variant, kLoaders>(arguments).run(warp - kFirstLoader - (warp > kScoutWarp ? 1 : 0));
  }
}

/// Quantized records land in L1. Unless it asks, a kernel inherits the small L1 of a matrix product before it.
template <class Variant>
void launch_attention(const DeviceCall& call, const Arguments& arguments) {
  static std::atomic<int> prepared_device = -1;
  if (prepared_device.load() != call.device().index) {
    cuda::check(cudaFuncSetAttribute(attend_kernel<Variant>, cudaFuncAttributePreferredSharedMemoryCarveout,
                                     cudaSharedmemCarveoutMaxL1),
                "dividing an SM's memory");
    prepared_device.store(call.device().index);
  }
  const Division& division = arguments.division;
  cuda::launch(attend_kernel<Variant>,
               {.blocks = division.blocks,
                .threads = kWarpgroups * kWarpgroupSize,
                .shared_bytes = division.shared.end(),
                .cluster_size = Variant::kPaired ? 2 : 1},
               call.stream(), arguments);
}

template <int kHeads>
void attend(const DeviceCall& call, const SparseMlaParams& params, const Division& division, const Partials& partials) {
  const int dims = params.work.dims;
  const Arguments arguments{cuda::make_tensor_map({params.q, 2, partials.lines, dims, 2 * dims}, kHeads), params,
                            division, partials};
  if constexpr (kHeads == kWideHeads) {
    if (division.paired) return launch_attention<Compiled<DType::kBFloat16, kHeads, true>>(call, arguments);
  }
  if (params.dtype == DType::kBFloat16) return launch_attention<Compiled<DType::kBFloat16, kHeads>>(call, arguments);
  launch_attention<Compiled<DType::kFloat16, kHeads>>(call, arguments);
}

}  // namespace narrows::mla_sm90
