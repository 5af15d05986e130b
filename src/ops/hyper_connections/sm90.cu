#include "cuda/for_each.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "ops/hyper_connections/kernels.h"
#include "ops/hyper_connections/products.cuh"
#include "ops/hyper_connections/reference.h"

namespace narrows {
namespace sm90 {
namespace {

using cuda::FloatVector;
using cuda::kVector;
using cuda::kWarpSize;

constexpr int kFinishWarps = 8;
constexpr int kPostThreads = 128;

/// The second kernel of hc_pre. A block takes one token, or one for each of its warps if it need not collapse them.
struct FinishWork {
  ProductsWork products;
  int block_tokens;
};

using WarpRows = float[kFinishWarps][kSums + 1];

/// Each warp adds up the slices of a token, or its share of them. Lane i has sum i.
__device__ __forceinline__ float add_slices(const FinishWork& work, int64_t first_token) {
  const ProductsWork& products = work.products;
  const int warp = threadIdx.x / kWarpSize;
  const bool shares = work.block_tokens == 1;
  const int64_t token = shares ? first_token : smaller(first_token + warp, products.params.shape.tokens - 1);
  const float* sums = products.sums + token * products.slices.value() * kSums + threadIdx.x % kWarpSize;
  constexpr int kInFlight = 20;
  const int step = shares ? kFinishWarps : 1;
  float total = 0;
  for (int first = shares ? warp : 0; first < products.slices.value(); first += kInFlight * step) {
    float parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slice = first + i * step;
      parts[i] = slice < products.slices.value() ? sums[slice * kSums] : 0;
    }
#pragma unroll
    for (const float part : parts) total += part;
  }
  if (!shares) return total;
  __shared__ WarpRows shared;
  shared[warp][threadIdx.x % kWarpSize] = total;
  __syncthreads();
  total = 0;
#pragma unroll
  for (const auto& row : shared) total += row[threadIdx.x % kWarpSize];
  return total;
}

/// By all warps but the first. Lane i brings pre[i].
template <DType kType>
__device__ __forceinline__ void collapse(const HcPreParams& params, int64_t token, float pre) {
  constexpr int kStride = (kFinishWarps - 1) * kWarpSize;
  float factors[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) factors[i] = __shfl_sync(cuda::kFullMask, pre, i);
  for (int vector = threadIdx.x - kWarpSize; vector < params.shape.width / kVector; vector += kStride) {
    FloatVector<kType> x[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) x[i] = stream_vector<kType>(params.residual.row(token, i), vector);
    vector_at<kType>(params.hidden.row(token), vector) = weighted_sum(x, factors);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kFinishWarps* kWarpSize) finish_kernel(const __grid_constant__ FinishWork work) {
  __shared__ WarpRows logits;
  const HcPreParams& params = work.products.params;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // The last tokens come first, as they may still be in L2.
  const int64_t first = int64_t{gridDim.x - 1 - blockIdx.x} * work.block_tokens;
  const auto tokens = static_cast<int>(smaller<int64_t>(work.block_tokens, params.shape.tokens - first));
  cuda::pdl_launch_dependents_and_wait();

  const LaneLogit logit_of(params);
  const float logit = logit_of(params, add_slices(work, first));
  logits[warp][lane] = logit;
  __syncthreads();
  // The last warps store, so that the first goes straight to Sinkhorn's long chain.
  if (const int token = kFinishWarps - 1 - warp; token < tokens && lane < kStreams) {
    params.pre[(first + token) * kStreams + lane] = params.pre_of(logits[token][lane]);
    params.post[(first + token) * kStreams + lane] = params.post_of(logits[token][kStreams + lane]);
  }
  if (threadIdx.x < tokens) write_comb(params, first + lane, logits[lane] + 2 * kStreams);
  if (warp > 0 && params.pre_mix == nullptr) collapse<kType>(params, first, params.pre_of(logit));
}

struct PostWork {
  HcPostParams params;
  FastDivmod token_blocks;
};

/// A thread for each vector of a token's rows.
template <DType kType>
__global__ void __launch_bounds__(kPostThreads) post_kernel(const __grid_constant__ PostWork work) {
  const HcPostParams& params = work.params;
  const int64_t token = work.token_blocks.divide(blockIdx.x);
  const int vector = (blockIdx.x - token * work.token_blocks.value()) * kPostThreads + threadIdx.x;
  cuda::pdl_launch_dependents();
  const bool inside = vector * kVector < params.shape.width;
  if (inside && token < kEarlyTokens) {
    // A whole sublayer has run since the residual was last read.
#pragma unroll
    for (int i = 0; i < kStreams; ++i) cuda::prefetch_to_l2(&vector_at<kType>(params.residual.row(token, i), vector));
  }
  cuda::pdl_wait();
  if (!inside) return;

  FloatVector<kType> x[1 + kStreams] = {stream_vector<kType>(params.hidden.row(token), vector)};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) x[1 + i] = stream_vector<kType>(params.residual.row(token, i), vector);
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

/// Few tokens get narrow slices, so that every SM fetches some of the weight. Many get wide ones, and so few sums.
ProductsWork plan_products(const HcPreParams& params, int resident_blocks) {
  constexpr int kWidestSlice = 10;
  const int64_t steps = ceil_div(params.shape.width, ProductsWork::kStepVectors * kVector);
  const int64_t useful_groups = ceil_div(params.shape.tokens, ProductsWork::kBlockTokens);
  const int64_t slice_steps =
      smaller<int64_t>(ceil_div(steps * useful_groups, resident_blocks), smaller<int64_t>(steps, kWidestSlice));
  const int64_t slices = ceil_div(steps, slice_steps);
  return {params, static_cast<int>(slice_steps), FastDivmod(static_cast<int>(slices)),
          static_cast<int>(clamped<int64_t>(resident_blocks / slices, 1, useful_groups)), nullptr};
}

template <DType kType>
void run_pre(const DeviceCall& call, const HcPreParams& params) {
  const int64_t tokens = params.shape.tokens;
  const int sm_count = call.gpu().sm_count;
  // More warps in a long run would only push each other's half-read lines out of the caches.
  const int blocks_per_sm = tokens <= ProductsWork::kBlockTokens ? 2 : 1;
  ProductsWork work = plan_products(params, blocks_per_sm * sm_count);
  const Tensor sums = call.scratch(DType::kFloat32, {tokens, work.slices.value(), kSums});
  work.sums = static_cast<float*>(sums.data);
  cuda::launch(products_kernel<kType>,
               {.blocks = work.groups * work.slices.value(),
                .threads = ProductsWork::kThreads,
                .shared_bytes = work.slice_steps * ProductsWork::kStepPieces * static_cast<int>(sizeof(uint4)),
                .blocks_per_sm = blocks_per_sm},
               call.stream(), work);
  const int block_tokens = params.pre_mix != nullptr && tokens > 2 * sm_count ? kFinishWarps : 1;
  cuda::launch(finish_kernel<kType>,
               {.blocks = ceil_div(tokens, block_tokens), .threads = kFinishWarps * kWarpSize, .blocks_per_sm = 8},
               call.stream(), FinishWork{work, block_tokens});
}

}  // namespace
}  // namespace sm90

void hc_pre_sm90(const DeviceCall& call, const HcPreParams& params) {
  const auto [tokens, streams, width, dtype] = params.shape;
  if (streams == sm90::kStreams && is_aligned(params.hidden.data, 16)) {
    if (try_hc_pre_in_one_pass(call, params)) return;
    return cuda::with_float_type(dtype, [&](auto type) { sm90::run_pre<decltype(type)::value>(call, params); });
  }
  const Tensor scratch = call.scratch(DType::kFloat32, {tokens, count_mixes(streams) + 1});
  auto* sums = static_cast<float*>(scratch.data);
  cuda::launch_for_each(call.stream(), scratch.numel(), ReferenceProducts{params, sums});
  cuda::launch_for_each(call.stream(), tokens, ReferenceCoefficients{params, sums});
  cuda::launch_for_each(call.stream(), tokens * width, ReferenceCollapse{params});
}

void hc_post_sm90(const DeviceCall& call, const HcPostParams& params) {
  const StreamShape& shape = params.shape;
  if (shape.streams != sm90::kStreams || !is_aligned(params.out.data, 16)) {
    return cuda::launch_for_each(call.stream(), shape.tokens * shape.streams * shape.width, ReferencePost{params});
  }
  const auto token_blocks = static_cast<int>(ceil_div(shape.width, sm90::kPostThreads * cuda::kVector));
  cuda::with_float_type(shape.dtype, [&](auto type) {
    cuda::launch(sm90::post_kernel<decltype(type)::value>,
                 {.blocks = shape.tokens * token_blocks, .threads = sm90::kPostThreads, .blocks_per_sm = 8},
                 call.stream(), sm90::PostWork{params, FastDivmod(token_blocks)});
  });
}

}  // namespace narrows
