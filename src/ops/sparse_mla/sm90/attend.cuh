// The attention kernel and its launch. docs/ops/sparse-mla.md explains the design.
//
// Warpgroup 0 scores the tiles, and the next one or two sum them. The other warps load them, but for the scout.
#pragma once

#include <atomic>
#include <type_traits>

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
inline constexpr int kStepsPerBox = kBoxDims / cuda::kMma16Depth;

template <DType kType, int kHeads>
using Scorer = std::conditional_t<kHeads == kWideHeads, WideScorer<kType>, NarrowScorer<kType, kHeads>>;
template <DType kType, int kHeads>
using Summer = std::conditional_t<kHeads == kWideHeads, WideSummer<kType>, NarrowSummer<kType, kHeads>>;

/// Heads past a row's last are those of the next row, or zeros. Nothing of theirs is stored.
template <int kHeads>
__device__ __forceinline__ void request_queries(const Arguments& arguments, int line) {
  constexpr int kBytes = kHeads * kBoxRowBytes;
  const int boxes = arguments.params.work.dims / kBoxDims;
  const int warp = __shfl_sync(kAllLanes, warp_in_group(), 0);
  if (cuda::elect_one()) {
    if (warp == 0) queries_loaded().arrive_expecting(boxes * kBytes);
#pragma unroll 1
    for (int box = warp; box < boxes; box += 4) {
      cuda::load_box(queries_address() + box * kBytes, {&arguments.queries, line, box * kBoxDims}, queries_loaded(),
                     cuda::Reuse::kNone);
    }
  }
  __syncwarp();
}

/// Only starts the product.
template <class Scorer, int kHeads>
__device__ __forceinline__ void multiply_keys(typename Scorer::Scores& scores, uint32_t stage, bool has_tail) {
  const auto multiply_box = [&](int box) {
#pragma unroll
    for (int step = 0; step < kStepsPerBox; ++step) {
      Scorer::multiply(scores, {queries_address(), kHeads * kBoxRowBytes, box}, {stage, kBoxBytes, box}, step,
                       box + step > 0);
    }
  };
  cuda::begin_mma_batch();
#pragma unroll
  for (int box = 0; box < kValueBoxes; ++box) multiply_box(box);
  cuda::end_mma_batch();
  if (has_tail) {
    cuda::begin_mma_batch();
    multiply_box(kValueBoxes);
    cuda::end_mma_batch();
  }
}

template <DType kType, int kHeads>
inline constexpr int kHandoverThreads = (1 + Summer<kType, kHeads>::kWarpgroups) * kWarpgroupSize;

/// Turns each tile into softmax weights. The next note is read while the tensor cores are busy.
template <DType kType, int kHeads>
__device__ __forceinline__ void score_tiles(const Arguments& arguments) {
  Scorer<kType, kHeads> scorer;
  float sink = 0;
  uint32_t query_parity = 0;
  Tile tile;
  TileHeader header = tile.read_header();
  if (!header.kind.has(TileKind::kStop)) request_queries<kHeads>(arguments, tile.note().job.line);
  while (!header.kind.has(TileKind::kStop)) {
    Note& note = tile.note();
    if (header.kind.has(TileKind::kFirst)) {
      scorer = {};
      sink = fetch_sink(arguments, note.job, scorer.concluded_head());
      queries_loaded().wait(query_parity);
      query_parity ^= 1;
    }
    tile.wait(Phase::kFilled);
    cuda::publish_to_copy_engine();  // On the loaders' behalf: there it would wait for their next loads.
    typename decltype(scorer)::Scores scores = {};
    multiply_keys<decltype(scorer), kHeads>(scores, header.stage, arguments.params.work.dims > kMlaValueDims);
    const Tile next{tile.number + 1};
    const TileHeader next_header = next.read_header();
    cuda::wait_for_mma<0>();
    cuda::pin(scores);
    if (next_header.kind.has(TileKind::kFirst)) {
      cuda::sync_named<3>(kWarpgroupSize);
      request_queries<kHeads>(arguments, next.note().job.line);
    }
    const TileScale scale(arguments.params.softmax_scale, header.kind);
    scorer.weigh(scores, header.valid, scale, note, weights_address<kHeads>(arguments, header.stage));
    cuda::publish_to_copy_engine();
    if (header.kind.has(TileKind::kLast)) scorer.conclude(arguments, note, sink);
    __syncwarp();
    cuda::arrive_named(tile.handover(), kHandoverThreads<kType, kHeads>);
    tile = next, header = next_header;
  }
}

/// Adds up the weighted values, and stores each job's results.
template <DType kType, int kHeads>
__device__ __forceinline__ void sum_tiles(const Arguments& arguments, int warpgroup) {
  Summer<kType, kHeads> summer(warpgroup);
  for (Tile tile;; ++tile.number) {
    const Note& note = tile.note();
    const TileHeader header = tile.read_header();
    if (header.kind.has(TileKind::kStop)) return;
    const bool first = header.kind.has(TileKind::kFirst);
    cuda::sync_named(tile.handover(), kHandoverThreads<kType, kHeads>);
    if (!first) summer.rescale(summer.read(note.rescale));
    summer.pin();
    cuda::begin_mma_batch();
#pragma unroll
    for (int step = 0; step < kTileTerms / cuda::kMma16Depth; ++step) {
      summer.multiply({weights_address<kHeads>(arguments, header.stage)}, header.stage, step, step > 0 || !first);
    }
    cuda::end_mma_batch();
    const Job job = note.job;
    const auto factors = summer.read(note.normalize);
    cuda::wait_for_mma<0>();
    summer.pin();
    tile.report(Phase::kDone);
    if (!header.kind.has(TileKind::kLast)) continue;
    if (job.has_whole_row()) {
      summer.store_results(arguments.params.out + int64_t{job.line} * kMlaValueDims, job.heads, factors);
    } else {
      summer.store_partials(arguments.partials.out + partial_line(arguments, job) * kMlaValueDims, job.heads, factors);
    }
    __syncwarp();
  }
}

__device__ __forceinline__ void prepare(const Arguments& arguments, int warp, int summer_warps) {
  if (warp < kNotes && cuda::elect_one()) {
    const Tile tile{static_cast<uint32_t>(warp)};
    tile.barrier(Phase::kNoted).init(1);
    tile.barrier(Phase::kFilled).init(kLoaderArrivals);
    tile.barrier(Phase::kDone).init(summer_warps);
  } else if (warp == kNotes && cuda::elect_one()) {
    cuda::prefetch_map(&arguments.queries);
    queries_loaded().init(1);
    cuda::publish_barriers();
  }
  __syncthreads();
}

template <DType kType, int kHeads>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroupSize, 1)
    attend_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kSummers = Summer<kType, kHeads>::kWarpgroups;
  constexpr int kFirstLoader = 4 * (1 + kSummers);
  constexpr int kLoaders = 4 * kWarpgroups - kFirstLoader - 1;
  cuda::release_next_kernel();
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
  prepare(arguments, warp, 4 * kSummers);
  if (warp < 4) {
    cuda::give_up_registers<kStartRegisters - kSummers * kExtraRegisters>();
    score_tiles<kType, kHeads>(arguments);
  } else if (warp < kFirstLoader) {
    cuda::claim_registers<kStartRegisters + kExtraRegisters>();
    sum_tiles<kType, kHeads>(arguments, warp / 4 - 1);
  } else if (warp == kScoutWarp) {
    Scout(arguments).run();
  } else {
    Loader<kType, kLoaders>(arguments).run(warp - kFirstLoader - (warp > kScoutWarp ? 1 : 0));
  }
}

/// Quantized records land in L1. Unless it asks, a kernel inherits the small L1 of a matrix product before it.
template <int kHeads>
void ask_for_large_l1(int device) {
  static std::atomic<int> prepared_device = -1;
  if (prepared_device.load() == device) return;
  cuda::check(cudaFuncSetAttribute(attend_kernel<DType::kBFloat16, kHeads>,
                                   cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxL1),
              "dividing an SM's memory");
  prepared_device.store(device);
}

template <int kHeads>
void attend(const DeviceCall& call, const SparseMlaParams& params, const Division& division, const Partials& partials) {
  ask_for_large_l1<kHeads>(call.device().index);
  const int dims = params.work.dims;
  const Arguments arguments{cuda::make_tensor_map({params.q, 2, partials.lines, dims, 2 * dims}, kHeads), params,
                            division, partials};
  const auto kernel = params.dtype == DType::kBFloat16 ? attend_kernel<DType::kBFloat16, kHeads>
                                                       : attend_kernel<DType::kFloat16, kHeads>;
  cuda::launch(kernel, {division.blocks, kWarpgroups * kWarpgroupSize, division.shared.end()}, call.stream(),
               arguments);
}

}  // namespace narrows::mla_sm90
