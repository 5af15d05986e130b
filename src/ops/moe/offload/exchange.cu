#include "cuda/launch.cuh"
#include "ops/moe/offload/exchange.h"

namespace narrows::moe {
namespace {

constexpr int kThreads = 512;
constexpr int kWords = kMaxExperts / 32;

__device__ void copy_bias(const ExpertBias& bias, int expert, float* to) {
  for (int64_t column = threadIdx.x; column < bias.size; column += kThreads) {
    to[expert * bias.size + column] = bias.at(expert, column);
  }
}

/// A CTA for each token. Each finds the experts of the whole call.
__global__ void __launch_bounds__(kThreads) split_pairs_kernel(const __grid_constant__ SplitPairs split) {
  __shared__ uint32_t used[kWords];
  const MoeParams& moe = split.moe;
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < kWords) used[thread] = 0;
  cuda::pdl_wait();
  __syncthreads();
  for (int64_t pair_index = thread; pair_index < moe.pairs(); pair_index += kThreads) {
    if (const int expert = moe.expert(pair_index); expert >= 0) atomicOr(&used[expert / 32], 1U << expert % 32);
  }
  const int64_t token = blockIdx.x;
  for (int64_t column = thread; column < moe.hidden; column += kThreads) {
    split.cpu.x[token * moe.hidden + column] = load_float(split.x, moe.dtype, token * split.x_stride + column);
  }
  __syncthreads();

  const auto count_below = [&](int expert) {
    int count = expert % 32 == 0 ? 0 : __popc(used[expert / 32] << (32 - expert % 32));
    for (int word = 0; word < expert / 32; ++word) count += __popc(used[word]);
    return count;
  };
  const int taken = __float2int_rn(split.cpu_share * static_cast<float>(count_below(static_cast<int>(moe.experts))));
  for (int64_t slot = 0; slot < moe.top_k; ++slot) {
    const int64_t pair_index = token * moe.top_k + slot;
    const int expert = moe.expert(pair_index);
    const bool is_for_cpu = expert >= 0 && count_below(expert) < taken;
    if (thread == 0) {
      split.gpu_ids[pair_index] = is_for_cpu ? -1 : expert;
      split.cpu.ids[pair_index] = is_for_cpu ? expert : -1;
      split.cpu.weights[pair_index] = load_float(moe.weights, moe.weight_dtype, pair_index);
    }
    if (!is_for_cpu) continue;
    copy_bias(moe.gate_up_bias, expert, split.cpu.gate_up_bias);
    copy_bias(moe.down_bias, expert, split.cpu.down_bias);
  }
}

/// The load is volatile, so that no cache of the GPU answers with an earlier call's result.
__global__ void merge_results_kernel(const __grid_constant__ MoeParams moe, const float* cpu_out, const bool adds) {
  cuda::pdl_wait();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= moe.tokens * moe.hidden) return;
  const float part = static_cast<const volatile float*>(cpu_out)[index];
  store_float(moe.out, moe.dtype, index, adds ? load_float(moe.out, moe.dtype, index) + part : part);
}

}  // namespace

void split_pairs(void* stream, const SplitPairs& split) {
  cuda::launch(split_pairs_kernel, {split.moe.tokens, kThreads}, stream, split);
}

void merge_results(void* stream, const MoeParams& moe, const float* cpu_out, bool adds) {
  cuda::launch(merge_results_kernel, {ceil_div(moe.tokens * moe.hidden, kThreads), kThreads}, stream, moe, cpu_out,
               adds);
}

}  // namespace narrows::moe
