// hc_post, and the two-kernel hc_pre.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/hyper_connections/cuda/gemm.cuh"
#include "ops/hyper_connections/params.h"

namespace narrows {
namespace cuda {
namespace {

constexpr int kReduceWarps = 8;
constexpr int kPostThreads = 128;
constexpr int kStepBytes = GemmArgs::kStepWeights * sizeof(uint4);

/// For the second kernel of hc_pre, which reduces split-K and computes the coefficients. A CTA takes one token. If the
/// first kernel has done the collapse, it may take one for each warp instead.
struct ReduceArgs {
  GemmArgs gemm;
  int cta_tokens;
};

using WarpRows = float[kReduceWarps][kHcAccums + 1];

/// Sums a token's partial accumulators, in one warp or in all of them. Lane i gets accumulator i.
__device__ __forceinline__ float reduce_split_k(const ReduceArgs& args, int64_t first_token) {
  const GemmArgs& gemm = args.gemm;
  const int warp = threadIdx.x / kWarpSize;
  const bool splits_token = args.cta_tokens == 1;
  const int64_t token = splits_token ? first_token : smaller(first_token + warp, gemm.params.shape.tokens - 1);
  const float* acc = gemm.acc + token * gemm.split_k.value() * kHcAccums + threadIdx.x % kWarpSize;
  constexpr int kInFlight = 20;
  const int step = splits_token ? kReduceWarps : 1;
  float total = 0;
  for (int first = splits_token ? warp : 0; first < gemm.split_k.value(); first += kInFlight * step) {
    float parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int partition = first + i * step;
      parts[i] = partition < gemm.split_k.value() ? acc[partition * kHcAccums] : 0;
    }
#pragma unroll
    for (const float part : parts) total += part;
  }
  if (!splits_token) return total;
  __shared__ WarpRows shared;
  shared[warp][threadIdx.x % kWarpSize] = total;
  __syncthreads();
  total = 0;
#pragma unroll
  for (const auto& row : shared) total += row[threadIdx.x % kWarpSize];
  return total;
}

/// Run by all warps but the first. Lane i passes pre[i].
template <DType kType>
__device__ __forceinline__ void collapse(const HcPreParams& params, int64_t token, float pre) {
  constexpr int kStride = (kReduceWarps - 1) * kWarpSize;
  float factors[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) factors[i] = __shfl_sync(kFullMask, pre, i);
  for (int vector = threadIdx.x - kWarpSize; vector < params.shape.width / kVector; vector += kStride) {
    FloatVector<kType> x[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) x[i] = load_vector_once<kType>(params.residual.row(token, i), vector);
    vector_at<kType>(params.hidden.row(token), vector) = weighted_sum(x, factors);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kReduceWarps* kWarpSize) hc_reduce_kernel(const __grid_constant__ ReduceArgs args) {
  __shared__ WarpRows logits;
  const HcPreParams& params = args.gemm.params;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // The last tokens come first, as they may still be in L2.
  const int64_t first = int64_t{gridDim.x - 1 - blockIdx.x} * args.cta_tokens;
  const auto tokens = static_cast<int>(smaller<int64_t>(args.cta_tokens, params.shape.tokens - first));
  pdl_launch_dependents_and_wait();

  const LaneLogit logit_of(params);
  const float logit = logit_of(params, reduce_split_k(args, first));
  logits[warp][lane] = logit;
  __syncthreads();
  // The last warps store, so that the first goes straight to Sinkhorn's long dependency chain.
  if (const int token = kReduceWarps - 1 - warp; token < tokens && lane < kStreams) {
    params.pre[(first + token) * kStreams + lane] = params.pre_of(logits[token][lane]);
    params.post[(first + token) * kStreams + lane] = params.post_of(logits[token][kStreams + lane]);
  }
  if (threadIdx.x < tokens) write_comb(params, first + lane, logits[lane] + 2 * kStreams);
  if (warp > 0 && params.pre_mix == nullptr) collapse<kType>(params, first, params.pre_of(logit));
}

struct PostArgs {
  HcPostParams params;
  FastDivmod ctas_per_token;
};

/// A thread for each vector of a token's rows.
template <DType kType>
__global__ void __launch_bounds__(kPostThreads) hc_post_kernel(const __grid_constant__ PostArgs args) {
  const HcPostParams& params = args.params;
  const int64_t token = args.ctas_per_token.divide(blockIdx.x);
  const int vector = (blockIdx.x - token * args.ctas_per_token.value()) * kPostThreads + threadIdx.x;
  pdl_launch_dependents();
  const bool inside = vector * kVector < params.shape.width;
  if (inside && token < kEarlyTokens) {
    // A whole sublayer has run since the residual was last read, so it is ready but has probably left L2.
#pragma unroll
    for (int i = 0; i < kStreams; ++i) prefetch_to_l2(&vector_at<kType>(params.residual.row(token, i), vector));
  }
  pdl_wait();
  if (!inside) return;

  FloatVector<kType> x[1 + kStreams] = {load_vector_once<kType>(params.hidden.row(token), vector)};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) x[1 + i] = load_vector_once<kType>(params.residual.row(token, i), vector);
  float factors[kStreams][1 + kStreams];
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    factors[j][0] = params.post[token * kStreams + j];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) factors[j][1 + i] = params.comb[(token * kStreams + i) * kStreams + j];
  }
#pragma unroll
  for (int j = 0; j < kStreams; ++j) vector_at<kType>(params.out.row(token, j), vector) = weighted_sum(x, factors[j]);
}

/// With few tokens K is split finely, so that every SM loads some of the weight. With many it is split coarsely, which
/// leaves fewer partial accumulators.
GemmArgs plan_gemm(const HcPreParams& params, const DeviceProps& gpu, int blocks_per_sm) {
  const int max_partition_steps = smaller(gpu.shared_bytes_for(blocks_per_sm) / kStepBytes, 10);
  const int resident_ctas = blocks_per_sm * gpu.sm_count;
  const int64_t steps = ceil_div(params.shape.width, GemmArgs::kStepVectors * kVector);
  const int64_t token_tiles = ceil_div(params.shape.tokens, GemmArgs::kCtaTokens);
  const int64_t partition_steps =
      smaller<int64_t>(ceil_div(steps * token_tiles, resident_ctas), smaller<int64_t>(steps, max_partition_steps));
  const int64_t split_k = ceil_div(steps, partition_steps);
  return {params, static_cast<int>(partition_steps), FastDivmod(static_cast<int>(split_k)),
          static_cast<int>(clamped<int64_t>(resident_ctas / split_k, 1, token_tiles)), nullptr};
}

template <DType kType>
void run_pre(const DeviceCall& call, const HcPreParams& params) {
  const int64_t tokens = params.shape.tokens;
  const int sm_count = call.gpu().sm_count;
  // With many tokens, more warps would only evict each other's half-read cache lines.
  const int blocks_per_sm = tokens <= GemmArgs::kCtaTokens ? 2 : 1;
  GemmArgs args = plan_gemm(params, call.gpu(), blocks_per_sm);
  const Tensor acc = call.scratch(DType::kFloat32, {tokens, args.split_k.value(), kHcAccums});
  args.acc = static_cast<float*>(acc.data);
  launch(hc_gemm_kernel<kType>,
         {.blocks = args.m_splits * args.split_k.value(),
          .threads = GemmArgs::kThreads,
          .shared_bytes = args.partition_steps * kStepBytes,
          .blocks_per_sm = blocks_per_sm},
         call.stream(), args);
  const int cta_tokens = params.pre_mix != nullptr && tokens > 2 * sm_count ? kReduceWarps : 1;
  launch(hc_reduce_kernel<kType>,
         {.blocks = ceil_div(tokens, cta_tokens), .threads = kReduceWarps * kWarpSize, .blocks_per_sm = 8},
         call.stream(), ReduceArgs{args, cta_tokens});
}

std::string_view shape_unsupported_reason(const ResidualShape& shape, const ResidualView& out) {
  if (shape.streams != kStreams) return "it needs four residual streams";
  return is_aligned(out.data, 16) ? "" : "the output must be aligned to 16 bytes";
}

}  // namespace
}  // namespace cuda

std::string_view hc_pre_cuda_unsupported_reason(const DeviceCall& /*call*/, const HcPreParams& params) {
  return cuda::shape_unsupported_reason(params.shape, params.hidden);
}

void hc_pre_cuda(const DeviceCall& call, const HcPreParams& params) {
  cuda::with_float_type(params.shape.dtype, [&](auto type) { cuda::run_pre<decltype(type)::value>(call, params); });
}

std::string_view hc_post_cuda_unsupported_reason(const DeviceCall& /*call*/, const HcPostParams& params) {
  return cuda::shape_unsupported_reason(params.shape, params.out);
}

void hc_post_cuda(const DeviceCall& call, const HcPostParams& params) {
  const ResidualShape& shape = params.shape;
  const auto ctas_per_token = static_cast<int>(ceil_div(shape.width, cuda::kPostThreads * cuda::kVector));
  cuda::with_float_type(shape.dtype, [&](auto type) {
    cuda::launch(cuda::hc_post_kernel<decltype(type)::value>,
                 {.blocks = shape.tokens * ctas_per_token, .threads = cuda::kPostThreads, .blocks_per_sm = 8},
                 call.stream(), cuda::PostArgs{params, FastDivmod(ctas_per_token)});
  });
}

}  // namespace narrows
