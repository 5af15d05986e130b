// What follows each product: the activation of each slot, and the sum over a token's slots.
#include "core/fast_divmod.h"
#include "cuda/launch.cuh"
#include "cuda/math.cuh"
#include "cuda/warp.cuh"
#include "ops/moe/experts/sm90/rows.cuh"

namespace narrows::sm90 {
namespace {

constexpr int kThreads = 128;

struct Activation {
  const int32_t* row_of_slot;
  int slots;
  FloatRows gates;
  CodeRows to;
  float limit;
  int team_shift;
};

template <DType kType, bool kAligned, bool kIsActivated>
__global__ void __launch_bounds__(kMaxTeamLanes) activate_kernel(const __grid_constant__ Activation work) {
  cuda::pdl_launch_dependents();
  RowQuantizer quantizer(work.to, work.team_shift);
  const int slot = static_cast<int>(blockIdx.x) * quantizer.teams() + quantizer.team();
  const int row = slot < work.slots ? __ldcg(work.row_of_slot + slot) : -1;
  cuda::pdl_wait();
  if (row < 0 && (quantizer.teams() == 1 || (1 << work.team_shift) == cuda::kWarpSize)) return;

  quantizer.quantize(row, [&](int pass) {
    const int64_t start = row * work.gates.stride;
    RowPass floats = quantizer.load<kType, kAligned>(work.gates, start, pass, row >= 0);
    if constexpr (!kIsActivated) {
      const RowPass ups = quantizer.load<kType, kAligned>(work.gates, start + work.gates.size, pass, row >= 0);
#pragma unroll
      for (int i = 0; i < kHeldVectors; ++i) {
        if (!quantizer.is_used(pass, i)) break;
#pragma unroll
        for (int j = 0; j < kVector; ++j)
          floats.values[i][j] = cuda::swiglu(floats.values[i][j], ups.values[i][j], work.limit);
      }
    }
    return floats;
  });
}

struct Combination {
  MoeParams params;
  const int32_t* row_of_slot;
  FloatRows results;
  FastDivmod token_blocks;
};

/// A thread's slots, this many at a time.
constexpr int kBatch = 8;

struct SlotBatch {
  int rows[kBatch];
  float weights[kBatch];

  __device__ __forceinline__ SlotBatch(const Combination& work, int first, int last) {
    const int slot = first + static_cast<int>(threadIdx.x) % kBatch;
    const int row = slot < last ? __ldcg(work.row_of_slot + slot) : -1;
    const float weight = slot < last ? work.params.weight(slot) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = __shfl_sync(cuda::kFullMask, row, i);
      weights[i] = __shfl_sync(cuda::kFullMask, row < 0 ? 0 : weight, i);
    }
  }
};

template <DType kType, bool kAligned>
__device__ __forceinline__ void store_sums(const MoeParams& params, int token, int column,
                                           const float (&sums)[kVector]) {
  const int64_t index = token * params.hidden + column;
  if constexpr (kAligned) {
    cuda::FloatVector<kType> vector;
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) vector.set_pair(i, sums[2 * i], sums[2 * i + 1]);
    if (column < params.hidden) static_cast<cuda::FloatVector<kType>*>(params.out)[index / kVector] = vector;
  } else {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (column + i < params.hidden) store_float(params.out, kType, index + i, sums[i]);
    }
  }
}

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Combination work) {
  cuda::pdl_launch_dependents();
  const int token = work.token_blocks.divide(static_cast<int>(blockIdx.x));
  const int column = ((blockIdx.x - token * work.token_blocks.value()) * kThreads + threadIdx.x) * kVector;
  const int top_k = static_cast<int>(work.params.top_k);
  float sums[kVector] = {};
#pragma unroll 1
  for (int first = token * top_k; first < (token + 1) * top_k; first += kBatch) {
    const SlotBatch batch(work, first, (token + 1) * top_k);
    cuda::pdl_wait();
    cuda::FloatVector<kType> vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      vectors[i] =
          load_vector<kType, kAligned>(work.results, batch.rows[i] * work.results.stride, column, batch.rows[i] >= 0);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int pair = 0; pair < kVector / 2; ++pair) {
        sums[2 * pair] = fmaf(batch.weights[i], vectors[i].pair(pair).x, sums[2 * pair]);
        sums[2 * pair + 1] = fmaf(batch.weights[i], vectors[i].pair(pair).y, sums[2 * pair + 1]);
      }
    }
  }
  store_sums<kType, kAligned>(work.params, token, column, sums);
}

/// A small launch waits beside the product before it. A large one wants L1 for its loads in flight.
cuda::LaunchConfig shape_of(const DeviceCall& call, int64_t blocks, int threads) {
  return {.blocks = blocks,
          .threads = threads,
          .max_shared_carveout = blocks <= 16 * call.gpu().sm_count,
          .blocks_per_sm = 16};
}

}  // namespace

void activate_slots(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_slot, const FloatRows& gates,
                    bool is_activated, const CodeRows& to) {
  const int shift = team_shift(params.slots(), to.columns, call.gpu());
  const int threads = larger(kThreads, 1 << shift);
  const Activation work = {row_of_slot, static_cast<int>(params.slots()), gates, to, params.limit, shift};
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    auto kernel = gates.aligned ? activate_kernel<kType, true, false> : activate_kernel<kType, false, false>;
    if constexpr (kType != DType::kFloat32) {
      if (is_activated) kernel = activate_kernel<kType, true, true>;
    }
    cuda::launch(kernel, shape_of(call, ceil_div(params.slots(), threads >> shift), threads), call.stream(), work);
  });
}

void combine_slots(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_slot,
                   const FloatRows& results) {
  const int64_t token_blocks = ceil_div(params.hidden, kThreads * kVector);
  const Combination work = {params, row_of_slot, results, FastDivmod(static_cast<int>(token_blocks))};
  const bool aligned = results.aligned && is_aligned(params.out, 16);
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    cuda::launch(aligned ? combine_kernel<kType, true> : combine_kernel<kType, false>,
                 shape_of(call, params.tokens * token_blocks, kThreads), call.stream(), work);
  });
}

}  // namespace narrows::sm90
