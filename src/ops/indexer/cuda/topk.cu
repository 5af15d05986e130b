// The top-k kernel: one CTA for each row's keys, and in a source call one more for its candidates.
#include "cuda/launch.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/topk.cuh"
#include "ops/indexer/cuda/topk_task.cuh"

namespace narrows::indexer {
namespace {

/// The maximum score of each candidate but the newest, which may be incomplete and is always selected.
template <int kThreads>
__device__ __forceinline__ ScoreArray candidate_maxima(const IndexerChunk& chunk, float* scratch, int visible) {
  const int size = 1 << chunk.candidate_shift;
  const int count = max((visible - 1) >> chunk.candidate_shift, 0);
  const float* fine = size < kGroupKeys ? scratch : scratch + chunk.layout.scratch.group_max;
  const int factor = size < kGroupKeys ? size : size / kGroupKeys;
  if (factor == 1) return {fine, count, nullptr};
  float* candidate_max = scratch + chunk.layout.scratch.candidate_max;
#pragma unroll 4
  for (int candidate = threadIdx.x; candidate < count; candidate += kThreads) {
    float best = NAN;
#pragma unroll
    for (int i = 0; i < kMaxCandidateSize / kGroupKeys; ++i) {
      if (i < factor) best = fmaxf(best, fine[candidate * factor + i]);
    }
    candidate_max[candidate] = best;
  }
  __syncthreads();
  return {candidate_max, count, nullptr};
}

__device__ __forceinline__ void write_fragment(const IndexerChunk& chunk, const TopKOutput& output, int out_index,
                                               uint32_t kept, const SharedScores::ThreadFragment& fragment) {
  int32_t keys[SharedScores::ThreadFragment::kLength];
#pragma unroll
  for (int i = 0; i < fragment.kLength; ++i) keys[i] = output.key(chunk, (kept >> i & 1) != 0 ? fragment.index(i) : 0);
#pragma unroll
  for (int i = 0; i < fragment.kLength; ++i) {
    if ((kept >> i & 1) == 0) continue;
    if (output.scores != nullptr) output.scores[out_index] = fragment.scores[i];
    output.indices[out_index++] = keys[i];
  }
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads, kThreads >= 512 ? 1 : 768 / kThreads)
    topk_kernel(const __grid_constant__ IndexerChunk chunk, const TopKCapacity capacity) {
  extern __shared__ __align__(16) float buffers[];
  __shared__ typename BlockTopK<kThreads>::Shared shared;
  static_assert(sizeof(shared) <= TopKCapacity::kStaticBytes);
  cuda::pdl_launch_dependents();
  BlockTopK<kThreads> topk(*pin_in_register(&shared), pin_in_register(buffers), capacity);
  const TopKTask task = TopKTask::of(chunk, blockIdx.x);
  float* const scratch = chunk.scratch_of(task.row);
  const int visible = task.visible(chunk);
  const TopKOutput output = TopKOutput::of(chunk, task);
  output.prefetch_given(chunk);
  cuda::pdl_wait();

  const ScoreArray array = task.for_candidates ? candidate_maxima<kThreads>(chunk, scratch, visible)
                                               : ScoreArray{scratch, visible, scratch + chunk.layout.scratch.group_max};
  const int count = topk.run(array, task.k(chunk), [&](int out_index, uint32_t kept, const auto& fragment) {
    write_fragment(chunk, output, out_index, kept, fragment);
  });
  output.pad(count, task.newest(chunk, visible), threadIdx.x, kThreads);
}

}  // namespace

void select_topk(const DeviceCall& call, const IndexerChunk& chunk) {
  // A CTA of 512 threads has an SM to itself. With many rows, CTAs of 256 idle less at their barriers.
  const int per_sm = static_cast<int>(ceil_div(chunk.tasks(), call.gpu().sm_count));
  const int threads = per_sm > 2 ? 256 : 512;
  const auto capacity = TopKCapacity::for_k(larger(chunk.params.topk, chunk.params.num_candidates), call.gpu());
  cuda::launch(threads == 256 ? topk_kernel<256> : topk_kernel<512>, {chunk.tasks(), threads, capacity.bytes()},
               call.stream(), chunk, capacity);
}

}  // namespace narrows::indexer
