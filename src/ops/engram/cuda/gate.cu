// engram_gate on the GPU.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "kernels/residual/cuda.cuh"
#include "ops/engram/params.h"

namespace narrows {
namespace cuda {
namespace {

/// A CTA takes one residual stream of one token, and keeps it in registers between the reduction and the update.
struct GateArgs {
  static constexpr int kMaxThreads = 512;
  static constexpr int kThreadVectors = 4;

  GateParams params;
  FastDivmod streams;
};

__device__ __forceinline__ GateAccum sum_in_warp(const GateAccum& acc) {
  return {sum_in_lanes(acc.dot), sum_in_lanes(acc.residual_squares), sum_in_lanes(acc.key_squares)};
}

__device__ __forceinline__ GateAccum sum_in_cta(const GateAccum& acc) {
  __shared__ float3 by_warp[GateArgs::kMaxThreads / kWarpSize];
  const GateAccum own = sum_in_warp(acc);
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) by_warp[threadIdx.x / kWarpSize] = {own.dot, own.residual_squares, own.key_squares};
  __syncthreads();
  const float3 part = lane < blockDim.x / kWarpSize ? by_warp[lane] : float3{};
  return sum_in_warp({part.x, part.y, part.z});
}

template <DType kType>
__device__ __forceinline__ void prefetch_row(uint8_t* row, int vectors) {
  constexpr int kCacheLineVectors = 128 / sizeof(FloatVector<kType>);
  for (int vector = threadIdx.x * kCacheLineVectors; vector < vectors; vector += blockDim.x * kCacheLineVectors) {
    prefetch_to_l2(&vector_at<kType>(row, vector));
  }
}

template <DType kType>
__global__ void __launch_bounds__(GateArgs::kMaxThreads) gate_kernel(const __grid_constant__ GateArgs args) {
  constexpr int kCount = GateArgs::kThreadVectors;
  const GateParams& params = args.params;
  const int token = args.streams.divide(blockIdx.x);
  const int stream = blockIdx.x - token * args.streams.value();
  const auto vector = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
  const int vectors = params.shape.width / kVector;
  pdl_launch_dependents();
  // The lookup and a GEMM have run since the residual was written, so it is ready but has probably left L2.
  if (token < kEarlyTokens) prefetch_row<kType>(params.residual.row(token, stream), vectors);
  if (token == 0) prefetch_row<DType::kFloat32>(params.weight.row(stream), vectors);
  pdl_wait();

  FloatVector<kType> residual[kCount];
  FloatVector<kType> key[kCount];
  FloatVector<kType> value[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    residual[i] = load_vector_once<kType>(params.residual.row(token, stream), vector(i), vector(i) < vectors);
    key[i] = load_vector_once<kType>(params.key.row(token, stream), vector(i), vector(i) < vectors);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    value[i] = load_vector_once<kType>(params.value.row(token), vector(i), vector(i) < vectors);
  }
  const bool applies = params.applies(token);
  GateAccum acc;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    FloatVector<DType::kFloat32> weight = {};
    if (vector(i) < vectors) weight = vector_at<DType::kFloat32>(params.weight.row(stream), vector(i));
#pragma unroll
    for (int pair = 0; pair < kVectorPairs; ++pair) {
      acc.add(residual[i].pair(pair).x, weight.pair(pair).x, key[i].pair(pair).x);
      acc.add(residual[i].pair(pair).y, weight.pair(pair).y, key[i].pair(pair).y);
    }
  }
  const float gate = params.gate(sum_in_cta(acc));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (applies) residual[i] = weighted_sum<kType>({residual[i], value[i]}, {1, gate});
    if (vector(i) < vectors) vector_at<kType>(params.out.row(token, stream), vector(i)) = residual[i];
  }
}

}  // namespace
}  // namespace cuda

std::string_view engram_gate_cuda_unsupported_reason(const DeviceCall& /*call*/, const GateParams& params) {
  using cuda::GateArgs;
  if (params.shape.width > GateArgs::kMaxThreads * GateArgs::kThreadVectors * cuda::kVector)
    return "the width must be at most 16384";
  return is_aligned(params.out.data, 16) ? "" : "the output must be aligned to 16 bytes";
}

void engram_gate_cuda(const DeviceCall& call, const GateParams& params) {
  using cuda::GateArgs;
  const int64_t rows = params.shape.tokens * params.shape.streams;
  const int64_t threads =
      round_up(ceil_div(params.shape.width, cuda::kVector * GateArgs::kThreadVectors), cuda::kWarpSize);
  cuda::with_float_type(params.shape.dtype, [&](auto type) {
    cuda::launch(cuda::gate_kernel<decltype(type)::value>,
                 {.blocks = rows, .threads = static_cast<int>(threads), .blocks_per_sm = 8}, call.stream(),
                 GateArgs{params, FastDivmod(params.shape.streams)});
  });
}

}  // namespace narrows
