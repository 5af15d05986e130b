// engram_hash on the GPU.
#include "cuda/for_each.cuh"
#include "cuda/launch.cuh"
#include "ops/engram/kernels.h"
#include "ops/engram/reference.h"

namespace narrows {
namespace sm90 {
namespace {

constexpr int kThreads = 256;

/// A block takes a few tokens. A thread for each of them hashes its n-grams, and a thread for each result divides.
struct HashWork {
  static constexpr int kMaxTokens = 32;
  /// Of all layers together.
  static constexpr int kMaxGrams = 32;
  static constexpr int kMaxBuckets = kThreads;

  HashParams params;
  int block_tokens;
  FastDivmod buckets;
  FastDivmod columns;
  FastDivmod heads;
};

struct Bucket {
  uint64_t reciprocal;
  uint32_t size;
  uint32_t offset;

  /// The estimate of the quotient is at most one too small, and a size is below 2^31, so 32 bits hold the rest.
  __device__ __forceinline__ uint32_t row_of(uint64_t hash) const {
    const auto rest = static_cast<uint32_t>(hash - __umul64hi(hash, reciprocal) * size);
    return offset + (rest >= size ? rest - size : rest);
  }
};

__device__ __forceinline__ Bucket describe_bucket(const HashWork& work, int index) {
  const int layer = work.columns.divide(index);
  const int column = index - layer * work.columns.value();
  const uint32_t size = work.params.bucket_size(layer, column);
  uint32_t offset = 0;
#pragma unroll 8
  for (int before = 0; before < column; ++before) offset += work.params.bucket_size(layer, before);
  return {UINT64_MAX / size, size, offset};
}

__global__ void __launch_bounds__(kThreads) hash_kernel(const __grid_constant__ HashWork work) {
  __shared__ Bucket buckets[HashWork::kMaxBuckets];
  __shared__ uint64_t hashes[HashWork::kMaxTokens][HashWork::kMaxGrams + 1];
  __shared__ bool is_padding[HashWork::kMaxTokens];
  const HashParams& params = work.params;
  const int64_t first = int64_t{blockIdx.x} * work.block_tokens;
  const auto tokens = static_cast<int>(smaller<int64_t>(work.block_tokens, params.requests.rows - first));
  cuda::pdl_launch_dependents_and_wait();

  // The tokens go to the last warp, which rarely has buckets to describe as well.
  if (const int token = kThreads - 1 - threadIdx.x; token < tokens) {
    const RowLocation place = params.requests.locate(first + token);
    is_padding[token] = place.is_padding();
    if (!place.is_padding()) {
      const HashParams::Window window = params.window(first + token, place.sequence);
      for (int layer = 0, gram = 0; layer < params.layers; ++layer) {
        for (int length = 2; length <= params.longest; ++length)
          hashes[token][gram++] = params.hash(window, layer, length);
      }
    }
  }
  if (threadIdx.x < work.buckets.value()) buckets[threadIdx.x] = describe_bucket(work, threadIdx.x);
  __syncthreads();

  int32_t* out = params.out + first * work.buckets.value();
  for (int index = threadIdx.x; index < tokens * work.buckets.value(); index += kThreads) {
    const int token = work.buckets.divide(index);
    const int bucket = index - token * work.buckets.value();
    const uint64_t hash = hashes[token][work.heads.divide(bucket)];
    out[index] = is_padding[token] ? -1 : static_cast<int32_t>(buckets[bucket].row_of(hash));
  }
}

}  // namespace
}  // namespace sm90

void engram_hash_sm90(const DeviceCall& call, const HashParams& params) {
  using sm90::HashWork;
  const int64_t tokens = params.requests.rows;
  const int buckets = params.layers * params.columns();
  if (buckets > HashWork::kMaxBuckets || params.layers * (params.longest - 1) > HashWork::kMaxGrams) {
    return cuda::launch_for_each(call.stream(), tokens, ReferenceHash{params});
  }
  const auto block_tokens =
      static_cast<int>(smaller<int64_t>(ceil_div(tokens, call.gpu().sm_count), HashWork::kMaxTokens));
  const HashWork work{params, block_tokens, FastDivmod(buckets), FastDivmod(params.columns()),
                      FastDivmod(params.heads)};
  cuda::launch(sm90::hash_kernel, {ceil_div(tokens, block_tokens), sm90::kThreads}, call.stream(), work);
}

}  // namespace narrows
