// What follows each grouped GEMM: SwiGLU and quantization of each pair's row, and the weighted sum over a token's
// pairs.
#include "core/fast_divmod.h"
#include "cuda/launch.cuh"
#include "cuda/math.cuh"
#include "cuda/warp.cuh"
#include "ops/moe/experts/cuda/quantize_rows.cuh"

namespace narrows::moe {
namespace {

constexpr int kThreads = 128;

struct ActivateParams {
  const int32_t* row_of_pair;
  int pairs;
  FloatRows gates;
  CodeRows to;
  float limit;
  int lane_shift;
};

template <DType kType, bool kAligned, bool kIsActivated>
__global__ void __launch_bounds__(kMaxRowLanes) activate_kernel(const __grid_constant__ ActivateParams work) {
  cuda::pdl_launch_dependents();
  RowQuantizer quantizer(work.to, work.lane_shift);
  const int pair_index = static_cast<int>(blockIdx.x) * quantizer.rows_per_cta() + quantizer.row_in_cta();
  const int row = pair_index < work.pairs ? __ldcg(work.row_of_pair + pair_index) : -1;
  cuda::pdl_wait();
  if (row < 0 && (quantizer.rows_per_cta() == 1 || (1 << work.lane_shift) == cuda::kWarpSize)) return;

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

struct CombineParams {
  MoeParams params;
  const int32_t* row_of_pair;
  FloatRows results;
  FastDivmod ctas_per_token;
};

/// A thread loads this many pairs' results at a time.
constexpr int kBatch = 8;

struct PairBatch {
  int rows[kBatch];
  float weights[kBatch];

  __device__ __forceinline__ PairBatch(const CombineParams& work, int first, int last) {
    const int pair_index = first + static_cast<int>(threadIdx.x) % kBatch;
    const int row = pair_index < last ? __ldcg(work.row_of_pair + pair_index) : -1;
    const float weight = pair_index < last ? work.params.weight(pair_index) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = __shfl_sync(cuda::kFullMask, row, i);
      weights[i] = __shfl_sync(cuda::kFullMask, row < 0 ? 0 : weight, i);
    }
  }
};

template <DType kType, bool kAligned>
__device__ __forceinline__ void store_result(const MoeParams& params, int token, int column,
                                             const float (&acc)[kVector]) {
  const int64_t index = token * params.hidden + column;
  if constexpr (kAligned) {
    cuda::FloatVector<kType> vector;
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) vector.set_pair(i, acc[2 * i], acc[2 * i + 1]);
    if (column < params.hidden) static_cast<cuda::FloatVector<kType>*>(params.out)[index / kVector] = vector;
  } else {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (column + i < params.hidden) store_float(params.out, kType, index + i, acc[i]);
    }
  }
}

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ CombineParams work) {
  cuda::pdl_launch_dependents();
  const int token = work.ctas_per_token.divide(static_cast<int>(blockIdx.x));
  const int column = ((blockIdx.x - token * work.ctas_per_token.value()) * kThreads + threadIdx.x) * kVector;
  const int top_k = static_cast<int>(work.params.top_k);
  float acc[kVector] = {};
#pragma unroll 1
  for (int first = token * top_k; first < (token + 1) * top_k; first += kBatch) {
    const PairBatch batch(work, first, (token + 1) * top_k);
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
        acc[2 * pair] = fmaf(batch.weights[i], vectors[i].pair(pair).x, acc[2 * pair]);
        acc[2 * pair + 1] = fmaf(batch.weights[i], vectors[i].pair(pair).y, acc[2 * pair + 1]);
      }
    }
  }
  store_result<kType, kAligned>(work.params, token, column, acc);
}

/// A small launch waits on the same SMs as the GEMM before it. A large one wants L1 for its loads in flight.
cuda::LaunchConfig launch_config(const DeviceCall& call, int64_t blocks, int threads) {
  return {.blocks = blocks,
          .threads = threads,
          .max_shared_carveout = blocks <= 16 * call.gpu().sm_count,
          .blocks_per_sm = 16};
}

}  // namespace

void activate_and_quantize(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_pair,
                           const FloatRows& gates, bool is_activated, const CodeRows& to) {
  const int shift = lane_shift(params.pairs(), to.columns, call.gpu());
  const int threads = larger(kThreads, 1 << shift);
  const ActivateParams work = {row_of_pair, static_cast<int>(params.pairs()), gates, to, params.limit, shift};
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    auto kernel = gates.aligned ? activate_kernel<kType, true, false> : activate_kernel<kType, false, false>;
    if constexpr (kType != DType::kFloat32) {
      if (is_activated) kernel = activate_kernel<kType, true, true>;
    }
    cuda::launch(kernel, launch_config(call, ceil_div(params.pairs(), threads >> shift), threads), call.stream(), work);
  });
}

void combine(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_pair, const FloatRows& results) {
  const int64_t ctas_per_token = ceil_div(params.hidden, kThreads * kVector);
  const CombineParams work = {params, row_of_pair, results, FastDivmod(static_cast<int>(ctas_per_token))};
  const bool aligned = results.aligned && is_aligned(params.out, 16);
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    cuda::launch(aligned ? combine_kernel<kType, true> : combine_kernel<kType, false>,
                 launch_config(call, params.tokens * ctas_per_token, kThreads), call.stream(), work);
  });
}

}  // namespace narrows::moe
