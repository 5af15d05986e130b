// engram_hash on the GPU.
#include "cuda/launch.cuh"
#include "ops/engram/params.h"

namespace narrows {
namespace cuda {
namespace {

constexpr int kThreads = 256;

/// A CTA takes a few tokens. One thread for each token hashes its n-grams, and then one thread for each output takes
/// the remainder.
struct HashArgs {
  static constexpr int kMaxTokens = 32;
  /// Over all layers.
  static constexpr int kMaxGrams = 32;
  static constexpr int kMaxBuckets = kThreads;

  HashParams params;
  int cta_tokens;
  FastDivmod buckets;
  FastDivmod columns;
  FastDivmod heads;
};

struct Bucket {
  uint64_t reciprocal;
  uint32_t size;
  uint32_t offset;

  /// Barrett reduction. The estimated quotient is at most one too small and `size` is at most 2^31, so the remainder
  /// fits 32 bits.
  __device__ __forceinline__ uint32_t row_of(uint64_t hash) const {
    const auto remainder = static_cast<uint32_t>(hash - __umul64hi(hash, reciprocal) * size);
    return offset + (remainder >= size ? remainder - size : remainder);
  }
};

__device__ __forceinline__ Bucket describe_bucket(const HashArgs& args, int index) {
  const int layer = args.columns.divide(index);
  const int column = index - layer * args.columns.value();
  const uint32_t size = args.params.bucket_size(layer, column);
  uint64_t offset = 0;
#pragma unroll 8
  for (int before = 0; before < column; ++before) offset += args.params.bucket_size(layer, before);
  return {UINT64_MAX / size, size, HashParams::first_row(offset, size)};
}

__global__ void __launch_bounds__(kThreads) hash_kernel(const __grid_constant__ HashArgs args) {
  __shared__ Bucket buckets[HashArgs::kMaxBuckets];
  __shared__ uint64_t hashes[HashArgs::kMaxTokens][HashArgs::kMaxGrams + 1];
  __shared__ bool is_padding[HashArgs::kMaxTokens];
  const HashParams& params = args.params;
  const int64_t first = int64_t{blockIdx.x} * args.cta_tokens;
  const auto tokens = static_cast<int>(smaller<int64_t>(args.cta_tokens, params.requests.rows - first));
  pdl_launch_dependents_and_wait();

  // Tokens go to the last warp, which rarely has buckets to set up as well.
  if (const int token = kThreads - 1 - threadIdx.x; token < tokens) {
    const RowLocation location = params.requests.locate(first + token);
    is_padding[token] = location.is_padding();
    if (!location.is_padding()) {
      const HashParams::Window window = params.window(first + token, location.sequence);
      for (int layer = 0, gram = 0; layer < params.layers; ++layer) {
        for (int length = 2; length <= params.max_ngram; ++length)
          hashes[token][gram++] = params.hash(window, layer, length);
      }
    }
  }
  if (threadIdx.x < args.buckets.value()) buckets[threadIdx.x] = describe_bucket(args, threadIdx.x);
  __syncthreads();

  int32_t* out = params.out + first * args.buckets.value();
  for (int index = threadIdx.x; index < tokens * args.buckets.value(); index += kThreads) {
    const int token = args.buckets.divide(index);
    const int bucket = index - token * args.buckets.value();
    const uint64_t hash = hashes[token][args.heads.divide(bucket)];
    out[index] = is_padding[token] ? -1 : HashParams::id_of(buckets[bucket].row_of(hash));
  }
}

}  // namespace
}  // namespace cuda

std::string_view engram_hash_cuda_unsupported_reason(const DeviceCall& /*call*/, const HashParams& params) {
  using cuda::HashArgs;
  if (params.layers * params.columns() > HashArgs::kMaxBuckets)
    return "all layers together may have at most 256 buckets";
  return params.layers * (params.max_ngram - 1) > HashArgs::kMaxGrams
             ? "all layers together may have at most 32 n-grams"
             : "";
}

void engram_hash_cuda(const DeviceCall& call, const HashParams& params) {
  using cuda::HashArgs;
  const int64_t tokens = params.requests.rows;
  const int buckets = params.layers * params.columns();
  const auto cta_tokens =
      static_cast<int>(smaller<int64_t>(ceil_div(tokens, call.gpu().sm_count), HashArgs::kMaxTokens));
  const HashArgs args{params, cta_tokens, FastDivmod(buckets), FastDivmod(params.columns()), FastDivmod(params.heads)};
  cuda::launch(cuda::hash_kernel, {ceil_div(tokens, cta_tokens), cuda::kThreads}, call.stream(), args);
}

}  // namespace narrows
