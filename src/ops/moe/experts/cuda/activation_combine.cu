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
  RowBatches batches;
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
__device__ __forceinline__ void activate_row(const ActivateParams& work, RowQuantizer& quantizer, int pair_index,
                                             int row) {
  quantizer.quantize<kType>(row, [&](int pass) {
    const int64_t start = row * work.gates.stride;
    RowPass floats = quantizer.load<kType, kAligned>(work.gates, start, pass, true);
    if constexpr (kGating != Gating::kNone) {
      RowPass ups = quantizer.load<kType, kAligned>(work.gates, start + work.gates.size, pass, true);
      if constexpr (kGating == Gating::kGeneral) {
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

template <DType kType, bool kAligned, Gating kGating>
__global__ void __launch_bounds__(kMaxRowLanes, kGating == Gating::kNone ? 4 : 2)
    activate_kernel(const __grid_constant__ ActivateParams work) {
  cuda::pdl_launch_dependents();
  RowQuantizer quantizer(work.to, work.batches.lane_shift);
  const int first = work.batches.first();
  const int lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
  const bool has_pair = lane < work.batches.rows && first + lane < work.params.pairs();
  const int own_row = has_pair ? __ldcg(work.row_of_pair + first + lane) : -1;
  uint32_t left = __ballot_sync(cuda::kFullMask, own_row >= 0);
  cuda::pdl_wait();
#pragma unroll 1
  for (; left != 0; left &= left - 1) {
    const int place = __ffs(left) - 1;
    activate_row<kType, kAligned, kGating>(work, quantizer, first + place,
                                           __shfl_sync(cuda::kFullMask, own_row, place));
  }
}

struct CombineParams {
  MoeParams params;
  const int32_t* row_of_pair;
  FloatRows results;
  FastDivmod ctas_per_token;
};

/// A thread loads this many pairs' results at a time.
constexpr int kBatch = 8;
constexpr int kPassColumns = kThreads * kVector;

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
      weights[i] = __shfl_sync(cuda::kFullMask, weight, i);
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
__device__ __forceinline__ void add_batch(const CombineParams& work, const PairBatch& batch, int column,
                                          float (&acc)[kVector]) {
  cuda::FloatVector<kType> vectors[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    vectors[i] =
        load_vector<kType, kAligned>(work.results, batch.rows[i] * work.results.stride, column, batch.rows[i] >= 0);
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (batch.rows[i] < 0) continue;
#pragma unroll
    for (int pair = 0; pair < kVector / 2; ++pair) {
      acc[2 * pair] = fmaf(batch.weights[i], vectors[i].pair(pair).x, acc[2 * pair]);
      acc[2 * pair + 1] = fmaf(batch.weights[i], vectors[i].pair(pair).y, acc[2 * pair + 1]);
    }
  }
}

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ CombineParams work) {
  cuda::pdl_launch_dependents();
  const int ctas = work.ctas_per_token.value();
  const int token = work.ctas_per_token.divide(static_cast<int>(blockIdx.x));
  if (!work.params.has_output(token)) return cuda::pdl_wait();
  const int first_pair = token * static_cast<int>(work.params.top_k);
  const int end_pair = first_pair + static_cast<int>(work.params.top_k);
  PairBatch batch(work, first_pair, end_pair);
  cuda::pdl_wait();
#pragma unroll 1
  for (int first = (blockIdx.x - token * ctas) * kPassColumns; first < work.results.size;
       first += ctas * kPassColumns) {
    const int column = first + threadIdx.x * kVector;
    float acc[kVector] = {};
#pragma unroll 1
    for (int pair_index = first_pair; pair_index < end_pair;) {
      add_batch<kType, kAligned>(work, batch, column, acc);
      pair_index += kBatch;
      if (work.params.top_k > kBatch)
        batch = PairBatch(work, pair_index < end_pair ? pair_index : first_pair, end_pair);
    }
    if (work.params.down_bias.data != nullptr) add_biases(work.params, token, column, acc);
    store_result<kType, kAligned>(work.params, token, column, acc);
  }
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
  const RowBatches batches(params.pairs(), to.columns, call.gpu());
  const ActivateParams work = {params, row_of_pair, gates, to, batches};
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    auto kernel = gates.aligned ? activate_kernel<kType, true, Gating::kGeneral>
                                : activate_kernel<kType, false, Gating::kGeneral>;
    if constexpr (kType != DType::kFloat32) {
      if (gates.aligned && params.is_plain_swiglu()) kernel = activate_kernel<kType, true, Gating::kSwiglu>;
      if (is_activated) kernel = activate_kernel<kType, true, Gating::kNone>;
    }
    cuda::launch(kernel, launch_config(call, batches.ctas, batches.threads), call.stream(), work);
  });
}

void combine(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_pair, const FloatRows& results) {
  // With many tokens, a CTA takes all of one's columns, and so looks up its rows once.
  const int64_t ctas_per_token = params.tokens >= 16 * call.gpu().sm_count ? 1 : ceil_div(params.hidden, kPassColumns);
  const CombineParams work = {params, row_of_pair, results, FastDivmod(static_cast<int>(ctas_per_token))};
  const bool aligned = results.aligned && is_aligned(params.out, 16);
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    cuda::launch(aligned ? combine_kernel<kType, true> : combine_kernel<kType, false>,
                 launch_config(call, params.tokens * ctas_per_token, kThreads), call.stream(), work);
  });
}

}  // namespace narrows::moe
