// What follows each grouped GEMM: the activation and quantization of each pair's row, and the weighted sum over a
// token's pairs.
#include "core/fast_divmod.h"
#include "cuda/activation.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/moe/experts/cuda/quantize_rows.cuh"

namespace narrows::moe {
namespace {

constexpr int kThreads = 128;

/// What is left to do between the first GEMM and the quantization.
enum class Gating { kNone, kSwiglu, kGeneral };

struct ActivateParams {
  MoeParams params;
  const int32_t* row_of_pair;
  FloatRows gates;
  CodeRows to;
  int lane_shift;
};

/// Applies the router's weight and the bias to the first GEMM's results. `offset` is 0 for gates, and I for ups.
__device__ __forceinline__ void scale_and_add_bias(const ActivateParams& work, const RowQuantizer& quantizer, int pass,
                                                   int pair_index, int offset, RowPass& floats) {
  const int expert = work.params.expert(pair_index);
  const float weight = work.params.input_weight(pair_index);
#pragma unroll
  for (int i = 0; i < kHeldVectors * kVector; ++i) {
    const int column = quantizer.column(pass, i / kVector) + i % kVector - work.gates.first_column;
    float& value = floats.values[i / kVector][i % kVector];
    if (column >= 0 && column < work.gates.size) {
      value = fmaf(weight, value, work.params.gate_up_bias.at(expert, offset + column));
    }
  }
}

template <DType kType, bool kAligned, Gating kGating>
__global__ void __launch_bounds__(kMaxRowLanes) activate_kernel(const __grid_constant__ ActivateParams work) {
  cuda::pdl_launch_dependents();
  RowQuantizer quantizer(work.to, work.lane_shift);
  const int pair_index = static_cast<int>(blockIdx.x) * quantizer.rows_per_cta() + quantizer.row_in_cta();
  const int row = pair_index < work.params.pairs() ? __ldcg(work.row_of_pair + pair_index) : -1;
  cuda::pdl_wait();
  if (row < 0 && (quantizer.rows_per_cta() == 1 || (1 << work.lane_shift) == cuda::kWarpSize)) return;

  quantizer.quantize<kType>(row, [&](int pass) {
    const int64_t start = row * work.gates.stride;
    RowPass floats = quantizer.load<kType, kAligned>(work.gates, start, pass, row >= 0);
    if constexpr (kGating != Gating::kNone) {
      RowPass ups = quantizer.load<kType, kAligned>(work.gates, start + work.gates.size, pass, row >= 0);
      if (kGating == Gating::kGeneral && row >= 0) {
        scale_and_add_bias(work, quantizer, pass, pair_index, 0, floats);
        scale_and_add_bias(work, quantizer, pass, pair_index, work.gates.size, ups);
      }
      GatedActivation activation = work.params.activation;
      if (kGating == Gating::kSwiglu) activation.function = Activation::kSilu;
      cuda::with_activation(activation, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < kHeldVectors; ++i) {
          if (!quantizer.is_used(pass, i)) break;
#pragma unroll
          for (int j = 0; j < kVector; ++j) floats.values[i][j] = activate(floats.values[i][j], ups.values[i][j]);
        }
      });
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
    const float weight = pair_index < last ? work.params.output_weight(pair_index) : 0;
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

__device__ __forceinline__ void add_biases(const MoeParams& params, int token, int column, float (&acc)[kVector]) {
#pragma unroll 1
  for (int64_t pair_index = token * params.top_k; pair_index < (token + 1) * params.top_k; ++pair_index) {
    const int expert = params.expert(pair_index);
    if (expert < 0) continue;
    const float weight = params.output_weight(pair_index);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (column + i < params.hidden) acc[i] = fmaf(weight, params.down_bias.at(expert, column + i), acc[i]);
    }
  }
}

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ CombineParams work) {
  cuda::pdl_launch_dependents();
  const int token = work.ctas_per_token.divide(static_cast<int>(blockIdx.x));
  const int column = ((blockIdx.x - token * work.ctas_per_token.value()) * kThreads + threadIdx.x) * kVector;
  const int top_k = static_cast<int>(work.params.top_k);
  if (!work.params.has_output(token)) return cuda::pdl_wait();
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
  if (work.params.down_bias.data != nullptr) add_biases(work.params, token, column, acc);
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
  const int64_t ctas = ceil_div(params.pairs(), threads >> shift);
  const ActivateParams work = {params, row_of_pair, gates, to, shift};
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    auto kernel = gates.aligned ? activate_kernel<kType, true, Gating::kGeneral>
                                : activate_kernel<kType, false, Gating::kGeneral>;
    if constexpr (kType != DType::kFloat32) {
      if (gates.aligned && params.is_plain_swiglu()) kernel = activate_kernel<kType, true, Gating::kSwiglu>;
      if (is_activated) kernel = activate_kernel<kType, true, Gating::kNone>;
    }
    cuda::launch(kernel, launch_config(call, ctas, threads), call.stream(), work);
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
