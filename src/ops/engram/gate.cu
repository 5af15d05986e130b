// engram_gate on the GPU.
#include "cuda/for_each.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "kernels/residual/sm90.cuh"
#include "ops/engram/kernels.h"
#include "ops/engram/reference.h"

namespace narrows {
namespace sm90 {
namespace {

using cuda::FloatVector;
using cuda::kVector;
using cuda::kWarpSize;

/// A block holds one stream of one token in registers, between the sums and the update.
struct GateWork {
  static constexpr int kMaxThreads = 512;
  static constexpr int kThreadVectors = 4;

  GateParams params;
  FastDivmod streams;
};

__device__ __forceinline__ GateSums sum_of_warp(const GateSums& sums) {
  return {sum_of_lanes(sums.products), sum_of_lanes(sums.residual_squares), sum_of_lanes(sums.key_squares)};
}

__device__ __forceinline__ GateSums sum_of_block(const GateSums& sums) {
  __shared__ float3 of_warps[GateWork::kMaxThreads / kWarpSize];
  const GateSums own = sum_of_warp(sums);
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) of_warps[threadIdx.x / kWarpSize] = {own.products, own.residual_squares, own.key_squares};
  __syncthreads();
  const float3 part = lane < blockDim.x / kWarpSize ? of_warps[lane] : float3{};
  return sum_of_warp({part.x, part.y, part.z});
}

template <DType kType>
__device__ __forceinline__ void prefetch_row(uint8_t* row, int vectors) {
  constexpr int kLineVectors = 128 / sizeof(FloatVector<kType>);
  for (int vector = threadIdx.x * kLineVectors; vector < vectors; vector += blockDim.x * kLineVectors) {
    cuda::prefetch_to_l2(&vector_at<kType>(row, vector));
  }
}

template <DType kType>
__global__ void __launch_bounds__(GateWork::kMaxThreads) gate_kernel(const __grid_constant__ GateWork work) {
  constexpr int kCount = GateWork::kThreadVectors;
  const GateParams& params = work.params;
  const int token = work.streams.divide(blockIdx.x);
  const int stream = blockIdx.x - token * work.streams.value();
  const auto vector = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
  const int vectors = params.shape.width / kVector;
  cuda::pdl_launch_dependents();
  // The lookup and a product have run since the residual was written.
  if (token < kEarlyTokens) prefetch_row<kType>(params.residual.row(token, stream), vectors);
  if (token == 0) prefetch_row<DType::kFloat32>(params.weight.row(stream), vectors);
  cuda::pdl_wait();

  FloatVector<kType> residual[kCount];
  FloatVector<kType> key[kCount];
  FloatVector<kType> value[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    residual[i] = stream_vector<kType>(params.residual.row(token, stream), vector(i), vector(i) < vectors);
    key[i] = stream_vector<kType>(params.key.row(token, stream), vector(i), vector(i) < vectors);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    value[i] = stream_vector<kType>(params.value.row(token), vector(i), vector(i) < vectors);
  }
  const bool applies = params.applies(token);
  GateSums sums;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    FloatVector<DType::kFloat32> weight = {};
    if (vector(i) < vectors) weight = vector_at<DType::kFloat32>(params.weight.row(stream), vector(i));
#pragma unroll
    for (int pair = 0; pair < kVectorPairs; ++pair) {
      sums.add(residual[i].pair(pair).x, weight.pair(pair).x, key[i].pair(pair).x);
      sums.add(residual[i].pair(pair).y, weight.pair(pair).y, key[i].pair(pair).y);
    }
  }
  const float gate = params.gate(sum_of_block(sums));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (applies) residual[i] = weighted_sum<kType>({residual[i], value[i]}, {1, gate});
    if (vector(i) < vectors) vector_at<kType>(params.out.row(token, stream), vector(i)) = residual[i];
  }
}

}  // namespace
}  // namespace sm90

void engram_gate_sm90(const DeviceCall& call, const GateParams& params) {
  using sm90::GateWork;
  const int64_t rows = params.shape.tokens * params.shape.streams;
  const int64_t threads =
      round_up(ceil_div(params.shape.width, cuda::kVector * GateWork::kThreadVectors), cuda::kWarpSize);
  if (threads > GateWork::kMaxThreads || !is_aligned(params.out.data, 16)) {
    return cuda::launch_for_each(call.stream(), rows, ReferenceGate{params});
  }
  cuda::with_float_type(params.shape.dtype, [&](auto type) {
    cuda::launch(sm90::gate_kernel<decltype(type)::value>,
                 {.blocks = rows, .threads = static_cast<int>(threads), .blocks_per_sm = 8}, call.stream(),
                 GateWork{params, FastDivmod(params.shape.streams)});
  });
}

}  // namespace narrows
