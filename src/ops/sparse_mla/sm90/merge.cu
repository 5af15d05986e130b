// Merges the splits of each line by their log-sum-exp, in a fixed order.
#include <cfloat>

#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/sparse_mla/sm90/launch.h"

namespace narrows::mla_sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 8;
constexpr int kQuadsPerLine = kMlaValueDims / 4;
constexpr int kSplitsAtOnce = 8;
constexpr int kMaxLaneBits = 3;

/// A block merges one line at a time, or a 2^lane_bits-th of it. All its lines belong to one row.
struct MergeArguments {
  SparseMlaParams params;
  Division division;
  Partials partials;
  int lane_bits;  // 2^lane_bits lanes of a warp share four dimensions, and take the splits in turn.
  FastDivmod blocks_per_row;
};

/// Four dimensions of Σ exp(lse - peak) × out over some splits, and the sum of those weights.
struct Merged {
  float peak = -FLT_MAX;
  float weight = 0;
  float4 sums = {};

  __device__ __forceinline__ void raise_peak(float higher) {
    const float factor = __expf(peak - higher);
    *this = {higher, weight * factor, {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor}};
  }

  __device__ __forceinline__ void add(float lse, const float4& out) {
    const float share = __expf(lse - peak);
    weight += share;
    sums = {sums.x + share * out.x, sums.y + share * out.y, sums.z + share * out.z, sums.w + share * out.w};
  }

  __device__ __forceinline__ void join_lane(int bit) {
    raise_peak(fmaxf(peak, __shfl_xor_sync(cuda::kFullMask, peak, bit)));
    for (float* value : {&weight, &sums.x, &sums.y, &sums.z, &sums.w}) {
      *value += __shfl_xor_sync(cuda::kFullMask, *value, bit);
    }
  }
};

__device__ __forceinline__ Merged merge_own_splits(const MergeArguments& arguments, int line, int quad, int first,
                                                   int splits) {
  const Partials& partials = arguments.partials;
  Merged merged;
  for (; first < splits; first += kSplitsAtOnce << arguments.lane_bits) {
    float lse[kSplitsAtOnce];
    float4 out[kSplitsAtOnce];
    float peak = merged.peak;
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int split = first + (i << arguments.lane_bits);
      const int64_t place = split * partials.lines + line;
      lse[i] = split < splits ? __ldcg(partials.lse + place) : -INFINITY;
      out[i] = split < splits ? __ldcg(reinterpret_cast<const float4*>(partials.out) + place * kQuadsPerLine + quad)
                              : float4{};
    }
#pragma unroll
    for (const float value : lse) peak = fmaxf(peak, value);
    merged.raise_peak(peak);
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) merged.add(lse[i], out[i]);
  }
  return merged;
}

/// Undoes the order in which store_partials, of wide.cuh or of narrow.cuh, has put the dimensions.
__device__ __forceinline__ void store_quad(uint16_t* line, int quad, bool wide, uint32_t low, uint32_t high) {
  if (wide) {
    auto* to = reinterpret_cast<uint32_t*>(line + quad / 4 * 16 + quad % 4 * 2);
    to[0] = low, to[4] = high;
  } else {
    uint16_t* to = line + quad / 32 * 128 + quad % 32 / 8 * 16 + quad % 8;
    to[0] = low, to[8] = low >> 16, to[kBoxDims] = high, to[kBoxDims + 8] = high >> 16;
  }
}

/// `place` counts the quads of all lines.
__device__ __forceinline__ void merge_quad(const MergeArguments& arguments, int place, int turn, int splits) {
  const SparseMlaParams& params = arguments.params;
  const int line = place / kQuadsPerLine;
  const int quad = place % kQuadsPerLine;
  Merged merged = merge_own_splits(arguments, line, quad, turn, splits);
  for (int bit = cuda::kWarpSize >> arguments.lane_bits; bit < cuda::kWarpSize; bit *= 2) merged.join_lane(bit);
  if (turn > 0) return;
  const float factor = merged.weight == 0 ? 0 : __fdividef(1, merged.weight);
  const float4& sums = merged.sums;
  store_quad(params.out + int64_t{line} * kMlaValueDims, quad, arguments.division.group_size == kWideHeads,
             cuda::pack_pair(params.dtype, sums.x * factor, sums.y * factor),
             cuda::pack_pair(params.dtype, sums.z * factor, sums.w * factor));
  if (quad == 0) params.lse[line] = merged.peak + __logf(merged.weight);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    merge_kernel(const __grid_constant__ MergeArguments arguments) {
  const SparseMlaParams& params = arguments.params;
  cuda::pdl_launch_dependents();
  const int row = arguments.blocks_per_row.divide(blockIdx.x);
  const int blocks = arguments.blocks_per_row.value();
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int quads_in_warp = cuda::kWarpSize >> arguments.lane_bits;
  const int warp = ((blockIdx.x - row * blocks) * kThreads + threadIdx.x) / cuda::kWarpSize;
  const int turn = (lane << arguments.lane_bits) / cuda::kWarpSize;
  const int row_quads = params.work.heads * kQuadsPerLine;
  if (!params.work.slot_mode) cuda::pdl_wait();
  const int splits = arguments.division.splits_of(RowTiles::of(params, params.view(row)).all);
  cuda::pdl_wait();
  if (splits == 1) return;
  for (int quad = warp * quads_in_warp + (lane & (quads_in_warp - 1)); quad < row_quads;
       quad += blocks * kThreads >> arguments.lane_bits) {
    merge_quad(arguments, row * row_quads + quad, turn, splits);
  }
}

}  // namespace

void merge_splits(const DeviceCall& call, const SparseMlaParams& params, const Division& division,
                  const Partials& partials) {
  const MlaWork& work = params.work;
  int lane_bits = 0;
  while (lane_bits < kMaxLaneBits && kSplitsAtOnce << lane_bits < division.lap_splits.value()) ++lane_bits;
  const int resident = kBlocksPerSm * call.gpu().sm_count;
  const int blocks_per_row = clamped(static_cast<int>(resident / work.rows), 1, work.heads << lane_bits);
  cuda::launch(merge_kernel, {.blocks = work.rows * blocks_per_row, .threads = kThreads}, call.stream(),
               MergeArguments{params, division, partials, lane_bits, FastDivmod(blocks_per_row)});
}

}  // namespace narrows::mla_sm90
