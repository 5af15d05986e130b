// Merges the splits of each line by their log-sum-exp, in a fixed order.
#include <cfloat>

#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "cuda/sync.cuh"
#include "ops/sparse_mla/sm90/launch.h"

namespace narrows::mla_sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kQuadsPerLine = kMlaValueDims / 4;
constexpr int kSplitsAtOnce = 8;
constexpr int kMostLaneBits = 3;

struct MergeArguments {
  Partials partials;
  uint16_t* out;
  float* lse;
  DType dtype;
  int splits;
  int lane_bits;  // 2^lane_bits lanes of a warp share four dimensions, and take the splits in turn.
  bool wide;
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
    if (lse == -INFINITY) return;
    const float share = __expf(lse - peak);
    weight += share;
    sums = {sums.x + share * out.x, sums.y + share * out.y, sums.z + share * out.z, sums.w + share * out.w};
  }

  __device__ __forceinline__ void join_lane(int bit) {
    raise_peak(fmaxf(peak, __shfl_xor_sync(cuda::kAllLanes, peak, bit)));
    for (float* value : {&weight, &sums.x, &sums.y, &sums.z, &sums.w}) {
      *value += __shfl_xor_sync(cuda::kAllLanes, *value, bit);
    }
  }
};

__device__ __forceinline__ Merged merge_own_splits(const MergeArguments& arguments, int line, int quad, int first) {
  const Partials& partials = arguments.partials;
  Merged merged;
  for (; first < arguments.splits; first += kSplitsAtOnce << arguments.lane_bits) {
    float lse[kSplitsAtOnce];
    float4 out[kSplitsAtOnce];
    float peak = merged.peak;
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int split = first + (i << arguments.lane_bits);
      const int64_t place = split * partials.lines + line;
      lse[i] = split < arguments.splits ? __ldcg(partials.lse + place) : -INFINITY;
      out[i] = split < arguments.splits
                   ? __ldcg(reinterpret_cast<const float4*>(partials.out) + place * kQuadsPerLine + quad)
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

__global__ void __launch_bounds__(kThreads) merge_kernel(const MergeArguments arguments) {
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int quads_in_warp = cuda::kWarpSize >> arguments.lane_bits;
  const int place =
      (blockIdx.x * kThreads + threadIdx.x) / cuda::kWarpSize * quads_in_warp + (lane & (quads_in_warp - 1));
  const int line = place / kQuadsPerLine;
  const int quad = place % kQuadsPerLine;
  const int turn = (lane << arguments.lane_bits) / cuda::kWarpSize;
  cuda::enter_kernel();

  Merged merged = merge_own_splits(arguments, line, quad, turn);
  for (int bit = quads_in_warp; bit < cuda::kWarpSize; bit *= 2) merged.join_lane(bit);
  if (turn > 0) return;
  const float factor = merged.weight == 0 ? 0 : __fdividef(1, merged.weight);
  const float4& sums = merged.sums;
  store_quad(arguments.out + int64_t{line} * kMlaValueDims, quad, arguments.wide,
             cuda::pack_pair(arguments.dtype, sums.x * factor, sums.y * factor),
             cuda::pack_pair(arguments.dtype, sums.z * factor, sums.w * factor));
  if (quad == 0) arguments.lse[line] = merged.peak + __logf(merged.weight);
}

}  // namespace

void merge_splits(const DeviceCall& call, const SparseMlaParams& params, const Division& division,
                  const Partials& partials) {
  const int splits = division.splits.value();
  int lane_bits = 0;
  while (lane_bits < kMostLaneBits && kSplitsAtOnce << lane_bits < splits) ++lane_bits;
  const MergeArguments arguments{
      partials, params.out, params.lse, params.dtype, splits, lane_bits, division.group_size == kWideHeads};
  const int64_t blocks = (int64_t{partials.lines} * kQuadsPerLine << lane_bits) / kThreads;
  cuda::launch(merge_kernel, {.blocks = blocks, .threads = kThreads, .mostly_shared = true}, call.stream(), arguments);
}

}  // namespace narrows::mla_sm90
