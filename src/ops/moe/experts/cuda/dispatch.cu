// One kernel with four kinds of CTAs, none of which waits for another. The first writes the tile list. The next ones
// each counting-sort a range of pairs: they histogram all the pairs themselves, and so need no grid-wide scan. The next
// ones quantize the tokens, and the rest prefetch weights.
#include "core/fast_divmod.h"
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "cuda/warp.cuh"
#include "cuda/weight_prefetch.cuh"
#include "ops/moe/experts/cuda/list_tiles.cuh"
#include "ops/moe/experts/cuda/quantize_rows.cuh"

namespace narrows::moe {
namespace {

using gemm::kTokenAlignment;

constexpr int kMaxThreads = 512;
constexpr int kMaxSortCtas = 32;
/// Up to this many tokens, quantizing all is quicker than first reading which have an expert.
constexpr int kFewTokens = 1024;

struct DispatchParams {
  MoeParams params;
  Dispatch dispatch;
  FloatRows x;
  CodeRows to;
  int sort_ctas;
  int pairs_per_cta;
  int lane_shift;
  FastDivmod top_k;
  unsigned first_prefetch_cta;
  ExpertPrefetch prefetch;
};

/// As count_pairs, 16 bytes of ids at a time and for whole rounds of all threads. Returns the first pair that is left.
__device__ __forceinline__ int count_vectors(const MoeParams& params, int first, int last, uint32_t* counts) {
  constexpr int kInFlight = 4;
  const int shift = params.ids_are_int64 ? 1 : 2;
  const int round = kInFlight * kMaxThreads << shift;
  const auto experts = static_cast<uint32_t>(params.experts);
  const auto count = [&](uint32_t id) {
    if (id < experts) atomicAdd(counts + id, 1);
  };
#pragma unroll 2
  for (; first + round <= last; first += round) {
    uint4 ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      ids[i] = static_cast<const uint4*>(params.ids)[(first >> shift) + i * kMaxThreads + threadIdx.x];
    }
#pragma unroll
    for (const uint4& words : ids) {
      if (params.ids_are_int64) {
        count(words.y == 0 ? words.x : experts), count(words.w == 0 ? words.z : experts);
      } else {
        count(words.x), count(words.y), count(words.z), count(words.w);
      }
    }
  }
  return first;
}

/// Adds the pairs `first` to last - 1 to their experts' counts.
__device__ __forceinline__ void count_pairs(const MoeParams& params, int first, int last, uint32_t* counts) {
  constexpr int kInFlight = 16;
  const int threads = static_cast<int>(blockDim.x);
  if (threads == kMaxThreads && params.counts == nullptr && is_aligned(params.ids, sizeof(uint4))) {
    first = count_vectors(params, first, last, counts);
  }
#pragma unroll 1
  for (int pair_index = first + static_cast<int>(threadIdx.x); pair_index < last; pair_index += kInFlight * threads) {
    int experts[kInFlight];
    // One branch for all the loads keeps them in flight together.
    if (params.counts == nullptr) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) experts[i] = params.routed_expert(min(pair_index + i * threads, last - 1));
    } else {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) experts[i] = params.batched_expert(min(pair_index + i * threads, last - 1));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (experts[i] >= 0 && pair_index + i * threads < last) atomicAdd(counts + experts[i], 1);
    }
  }
}

/// For each expert, in shared memory.
struct Counters {
  uint32_t* next_row;  // That this CTA hands out.
  uint32_t* later;     // Pairs from this CTA's first on.
};

__device__ __forceinline__ void find_rows(const MoeParams& params, int first_pair, const Counters& counts) {
  count_pairs(params, 0, first_pair, counts.next_row);
  count_pairs(params, first_pair, static_cast<int>(params.pairs()), counts.later);
  __syncthreads();
  __shared__ cuda::BlockScan::Storage storage;
  cuda::BlockScan scan(storage);
  uint32_t rows = 0;
  for (unsigned first = 0; first < params.experts; first += blockDim.x) {
    const unsigned expert = first + threadIdx.x;
    const uint32_t count = expert < params.experts ? counts.next_row[expert] + counts.later[expert] : 0;
    const cuda::PrefixSum sum = scan((count + kTokenAlignment - 1) / kTokenAlignment * kTokenAlignment);
    if (expert < params.experts) counts.next_row[expert] += rows + sum.before;
    rows += sum.total;
  }
  __syncthreads();
}

__device__ __forceinline__ void sort_pairs(const DispatchParams& work) {
  const MoeParams& params = work.params;
  const int experts = static_cast<int>(params.experts);
  extern __shared__ uint32_t counters[];
  for (int i = threadIdx.x; i < 2 * experts + cuda::kWarpSize; i += blockDim.x) counters[i] = 0;
  const Counters counts = {counters, counters + experts};
  const int first = max(static_cast<int>(blockIdx.x) - 1, 0) * work.pairs_per_cta;
  const int last = min(first + work.pairs_per_cta, static_cast<int>(params.pairs()));
  __syncthreads();
  cuda::pdl_wait();
  cuda::pdl_launch_dependents();
  find_rows(params, first, counts);
  if (blockIdx.x == 0)
    return list_tiles(work.dispatch, {experts, counts.next_row, counts.later}, counters + 2 * experts);
  // The order of an expert's rows varies from run to run, and no result depends on it.
  for (int pair_index = first + threadIdx.x; pair_index < last; pair_index += blockDim.x) {
    const int expert = params.expert(pair_index);
    const int row = expert < 0 ? -1 : static_cast<int>(atomicAdd(counts.next_row + expert, 1));
    work.dispatch.row_of_pair[pair_index] = row;
    if (row >= 0) work.dispatch.token_of_row[row] = work.top_k.divide(pair_index);
  }
}

/// The work of CTA `cta` of prefetch.ctas().
__device__ __forceinline__ void prefetch_experts(const MoeParams& params, const ExpertPrefetch& prefetch,
                                                 unsigned cta) {
  const int expert = params.routed_expert(cta % prefetch.pairs);
  if (expert >= 0) cuda::prefetch_weights(prefetch.first_expert, cta / prefetch.pairs, expert * prefetch.expert_bytes);
}

/// Whether any of a token's experts is here, as few are under expert parallelism. A whole warp asks for one token.
__device__ __forceinline__ bool is_routed(const MoeParams& params, int token) {
  bool found = false;
  for (int i = threadIdx.x % cuda::kWarpSize; i < params.top_k; i += cuda::kWarpSize) {
    found |= params.expert(token * params.top_k + i) >= 0;
  }
  return __any_sync(cuda::kFullMask, found);
}

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kMaxThreads, 2) dispatch_kernel(const __grid_constant__ DispatchParams work) {
  // scatter_tokens must not start before this kernel's pdl_wait.
  if (gridDim.x > work.sort_ctas + 1) cuda::pdl_launch_dependents();
  if (blockIdx.x <= work.sort_ctas) return sort_pairs(work);
  if (blockIdx.x >= work.first_prefetch_cta) {
    cuda::pdl_wait();
    return prefetch_experts(work.params, work.prefetch, blockIdx.x - work.first_prefetch_cta);
  }
  RowQuantizer quantizer(work.to, work.lane_shift);
  const int token =
      (static_cast<int>(blockIdx.x) - work.sort_ctas - 1) * quantizer.rows_per_cta() + quantizer.row_in_cta();
  cuda::pdl_wait();
  const bool live = token < work.params.tokens && (work.params.tokens <= kFewTokens || is_routed(work.params, token));
  quantizer.quantize<kType>(live ? token : -1, [&](int pass) {
    return quantizer.load<kType, kAligned>(work.x, token * work.x.stride, pass, live);
  });
}

}  // namespace

void dispatch_tokens(const DeviceCall& call, const MoeParams& params, const Dispatch& dispatch, const FloatRows& x,
                     const CodeRows& to, const ExpertPrefetch& prefetch) {
  const int threads = params.pairs() > 2 * kMaxThreads ? kMaxThreads : kMaxRowLanes;
  const int64_t pairs_per_cta = round_up(ceil_div(params.pairs(), kMaxSortCtas), threads);
  const int sort_ctas = static_cast<int>(ceil_div(params.pairs(), pairs_per_cta));
  const int shift = lane_shift(params.tokens, to.columns, call.gpu());
  const int64_t ctas = 1 + sort_ctas + (x.size == 0 ? 0 : ceil_div(params.tokens, threads >> shift));
  const DispatchParams work = {params,
                               dispatch,
                               x,
                               to,
                               sort_ctas,
                               static_cast<int>(pairs_per_cta),
                               shift,
                               FastDivmod(static_cast<int>(params.top_k)),
                               static_cast<unsigned>(ctas),
                               prefetch};
  const cuda::LaunchConfig shape = {.blocks = ctas + prefetch.ctas(),
                                    .threads = threads,
                                    .shared_bytes = static_cast<int>(2 * params.experts + cuda::kWarpSize) * 4,
                                    .max_shared_carveout = threads < kMaxThreads,
                                    .blocks_per_sm = 2};
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    cuda::launch(x.aligned ? dispatch_kernel<kType, true> : dispatch_kernel<kType, false>, shape, call.stream(), work);
  });
}

}  // namespace narrows::moe
