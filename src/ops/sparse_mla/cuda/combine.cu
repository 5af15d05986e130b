// The split-KV combine kernel. It reduces the partial outputs of each query, weighted by their log-sum-exp, in a fixed
// order. A thread works on one vector of four output dimensions at a time.
#include <cfloat>

#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/sparse_mla/cuda/combine.h"

namespace narrows::mla {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 8;
constexpr int kVectorsPerQuery = kMlaValueDims / 4;
constexpr int kSplitsAtOnce = 8;
constexpr int kMaxLaneBits = 3;

/// A CTA combines one query at a time, or 1 / 2^lane_bits of one. All its queries belong to one row.
struct CombineArgs {
  SparseMlaParams params;
  SplitKvPlan plan;
  Partials partials;
  int lane_bits;  // 2^lane_bits lanes work on one vector, and take its splits round-robin.
  FastDivmod blocks_per_row;
};

/// Over some splits: one vector of Σ exp(lse - row_max) · out, and Σ exp(lse - row_max).
struct Combined {
  float row_max = -FLT_MAX;
  float row_sum = 0;
  float4 acc = {};

  __device__ __forceinline__ void raise_max(float new_max) {
    const float factor = __expf(row_max - new_max);
    *this = {new_max, row_sum * factor, {acc.x * factor, acc.y * factor, acc.z * factor, acc.w * factor}};
  }

  __device__ __forceinline__ void add(float lse, const float4& out) {
    const float scale = __expf(lse - row_max);
    row_sum += scale;
    acc = {acc.x + scale * out.x, acc.y + scale * out.y, acc.z + scale * out.z, acc.w + scale * out.w};
  }

  __device__ __forceinline__ void combine_with_lane(int bit) {
    raise_max(fmaxf(row_max, __shfl_xor_sync(cuda::kFullMask, row_max, bit)));
    for (float* value : {&row_sum, &acc.x, &acc.y, &acc.z, &acc.w}) {
      *value += __shfl_xor_sync(cuda::kFullMask, *value, bit);
    }
  }
};

__device__ __forceinline__ Combined combine_own_splits(const CombineArgs& args, int query, int vector, int first,
                                                       int splits) {
  const Partials& partials = args.partials;
  Combined combined;
  for (; first < splits; first += kSplitsAtOnce << args.lane_bits) {
    float lse[kSplitsAtOnce];
    float4 out[kSplitsAtOnce];
    float row_max = combined.row_max;
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int split = first + (i << args.lane_bits);
      const int64_t index = split * partials.queries + query;
      lse[i] = split < splits ? __ldcg(partials.lse + index) : -INFINITY;
      out[i] = split < splits
                   ? __ldcg(reinterpret_cast<const float4*>(partials.out) + index * kVectorsPerQuery + vector)
                   : float4{};
    }
#pragma unroll
    for (const float value : lse) row_max = fmaxf(row_max, value);
    combined.raise_max(row_max);
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) combined.add(lse[i], out[i]);
  }
  return combined;
}

/// Undoes the permutation of dimensions by store_partials, in sm90/mma_h64.cuh or sm90/mma_swap_ab.cuh.
__device__ __forceinline__ void store_vector(uint16_t* out, int vector, bool is_h64, uint32_t low, uint32_t high) {
  if (is_h64) {
    auto* to = reinterpret_cast<uint32_t*>(out + vector / 4 * 16 + vector % 4 * 2);
    to[0] = low, to[4] = high;
  } else {
    uint16_t* to = out + vector / 32 * 128 + vector % 32 / 8 * 16 + vector % 8;
    to[0] = low, to[8] = low >> 16, to[kBoxDims] = high, to[kBoxDims + 8] = high >> 16;
  }
}

/// `index` counts the vectors of all queries.
__device__ __forceinline__ void combine_vector(const CombineArgs& args, int index, int first_split, int splits) {
  const SparseMlaParams& params = args.params;
  const int query = index / kVectorsPerQuery;
  const int vector = index % kVectorsPerQuery;
  Combined combined = combine_own_splits(args, query, vector, first_split, splits);
  for (int bit = cuda::kWarpSize >> args.lane_bits; bit < cuda::kWarpSize; bit *= 2) combined.combine_with_lane(bit);
  if (first_split > 0) return;
  const float factor = combined.row_sum == 0 ? 0 : __fdividef(1, combined.row_sum);
  const float4& acc = combined.acc;
  store_vector(params.out + int64_t{query} * kMlaValueDims, vector, args.plan.block_heads == kMaxBlockHeads,
               cuda::pack_pair(params.dtype, acc.x * factor, acc.y * factor),
               cuda::pack_pair(params.dtype, acc.z * factor, acc.w * factor));
  if (vector == 0) params.lse[query] = combined.row_max + __logf(combined.row_sum);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) combine_kernel(const __grid_constant__ CombineArgs args) {
  const SparseMlaParams& params = args.params;
  cuda::pdl_launch_dependents();
  const int row = args.blocks_per_row.divide(blockIdx.x);
  const int blocks = args.blocks_per_row.value();
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int vectors_in_warp = cuda::kWarpSize >> args.lane_bits;
  const int warp = ((blockIdx.x - row * blocks) * kThreads + threadIdx.x) / cuda::kWarpSize;
  const int first_split = (lane << args.lane_bits) / cuda::kWarpSize;
  const int row_vectors = params.problem.heads * kVectorsPerQuery;
  // Slot mode reads no masks, so it can count the splits before it waits.
  if (!params.problem.slot_mode) cuda::pdl_wait();
  const int splits = args.plan.splits_of(RowTiles::of(params, params.view(row)).all);
  cuda::pdl_wait();
  if (splits == 1) return;
  for (int vector = warp * vectors_in_warp + (lane & (vectors_in_warp - 1)); vector < row_vectors;
       vector += blocks * kThreads >> args.lane_bits) {
    combine_vector(args, row * row_vectors + vector, first_split, splits);
  }
}

}  // namespace

void combine_splits(const DeviceCall& call, const SparseMlaParams& params, const SplitKvPlan& plan,
                    const Partials& partials) {
  const MlaProblem& problem = params.problem;
  int lane_bits = 0;
  while (lane_bits < kMaxLaneBits && kSplitsAtOnce << lane_bits < plan.splits_per_pass.value()) ++lane_bits;
  const int resident = kBlocksPerSm * call.gpu().sm_count;
  const int blocks_per_row = clamped(static_cast<int>(resident / problem.rows), 1, problem.heads << lane_bits);
  cuda::launch(combine_kernel, {.blocks = problem.rows * blocks_per_row, .threads = kThreads}, call.stream(),
               CombineArgs{params, plan, partials, lane_bits, FastDivmod(blocks_per_row)});
}

}  // namespace narrows::mla
