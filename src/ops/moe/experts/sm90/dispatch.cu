// Three kinds of blocks, none of which waits for another. The first lists the groups. The next ones sort a range of
// slots each: they count all the slots for themselves, which tells them where their own go. The rest quantize tokens.
#include "core/fast_divmod.h"
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"
#include "cuda/warp.cuh"
#include "ops/moe/experts/sm90/rows.cuh"

namespace narrows::sm90 {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxSorters = 32;
/// Groups are listed by size, in classes of this many tokens.
constexpr int kSizeStep = 16;
static_assert(kGroupWidths.back() / kSizeStep < cuda::kWarpSize);

struct Work {
  MoeParams params;
  Dispatch dispatch;
  FloatRows x;
  CodeRows to;
  int sorters;
  int sorter_slots;
  int team_shift;
  FastDivmod top_k;
};

/// Adds the slots `first` to last - 1 to their experts' counts.
__device__ __forceinline__ void count_slots(const MoeParams& params, int first, int last, uint32_t* counts) {
  constexpr int kInFlight = 16;
  const int threads = static_cast<int>(blockDim.x);
#pragma unroll 1
  for (int slot = first + static_cast<int>(threadIdx.x); slot < last; slot += kInFlight * threads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) experts[i] = params.expert(min(slot + i * threads, last - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (experts[i] >= 0 && slot + i * threads < last) atomicAdd(counts + experts[i], 1);
    }
  }
}

/// For each expert, in shared memory.
struct Tally {
  uint32_t* next_row;  // That this block hands out.
  uint32_t* later;     // Slots from this block's first on.
};

__device__ __forceinline__ void find_rows(const MoeParams& params, int first_slot, const Tally& tally) {
  count_slots(params, 0, first_slot, tally.next_row);
  count_slots(params, first_slot, static_cast<int>(params.slots()), tally.later);
  __syncthreads();
  __shared__ cuda::BlockScan::Storage storage;
  cuda::BlockScan scan(storage);
  uint32_t rows = 0;
  for (unsigned first = 0; first < params.experts; first += blockDim.x) {
    const unsigned expert = first + threadIdx.x;
    const uint32_t count = expert < params.experts ? tally.next_row[expert] + tally.later[expert] : 0;
    const cuda::PrefixSum sum = scan((count + kGroupAlignment - 1) / kGroupAlignment * kGroupAlignment);
    if (expert < params.experts) tally.next_row[expert] += rows + sum.before;
    rows += sum.total;
  }
  __syncthreads();
}

/// An expert's tokens in the fewest groups, of about the same size.
struct Division {
  uint32_t groups = 1;
  uint32_t size;
  uint32_t size_class;

  __device__ __forceinline__ Division(uint32_t count, const Grouping& grouping) : size(count) {
    if (count > grouping.capacity) {
      groups = (count + grouping.capacity - 1) / grouping.capacity;
      size = (count + groups - 1) / groups;
    }
    const auto padded = [&](uint32_t tokens) { return (tokens + grouping.step - 1) & -grouping.step; };
    size = padded(size);
    // On the left, only an expert's last group can be short.
    size_class = (grouping.tokens_left ? padded(count - (groups - 1) * size) : size) / kSizeStep;
  }
};

/// The largest groups come first, so that blocks which take tiles in turn end together. An expert's stay neighbours,
/// and share its weights in L2. `tally` is that of the first slot.
__device__ __forceinline__ void list_groups(const Work& work, const Tally& tally, uint32_t* by_size) {
  const Grouping& grouping = work.dispatch.grouping;
  const auto for_each_expert = [&](auto body) {
    for (unsigned expert = threadIdx.x; expert < work.params.experts; expert += blockDim.x) {
      if (tally.later[expert] > 0) body(expert, Division(tally.later[expert], grouping));
    }
  };
  // by_size[s] first counts the groups that are larger than s, and then hands out places.
  for_each_expert([&](unsigned, Division division) { atomicAdd(by_size + division.size_class, division.groups); });
  __syncthreads();
  uint32_t larger = 0;
  if (threadIdx.x < cuda::kWarpSize) {
    for (unsigned size = threadIdx.x + 1; size <= grouping.capacity / kSizeStep; ++size) larger += by_size[size];
    __syncwarp();
    by_size[threadIdx.x] = larger;
  }
  __syncthreads();
  for_each_expert([&](unsigned expert, Division division) {
    TokenGroup* group = work.dispatch.groups + atomicAdd(by_size + division.size_class, division.groups);
    for (uint32_t done = 0; done < tally.later[expert]; done += division.size) {
      *group++ = {static_cast<int32_t>(tally.next_row[expert] + done), min(division.size, tally.later[expert] - done),
                  expert, division.groups > 1};
    }
  });
  for (int group = by_size[0] + threadIdx.x; group < grouping.groups; group += blockDim.x)
    work.dispatch.groups[group] = {};
}

__device__ __forceinline__ void sort_slots(const Work& work) {
  const MoeParams& params = work.params;
  const int experts = static_cast<int>(params.experts);
  extern __shared__ uint32_t counters[];
  for (int i = threadIdx.x; i < 2 * experts + cuda::kWarpSize; i += blockDim.x) counters[i] = 0;
  const Tally tally = {counters, counters + experts};
  const int first = max(static_cast<int>(blockIdx.x) - 1, 0) * work.sorter_slots;
  const int last = min(first + work.sorter_slots, static_cast<int>(params.slots()));
  __syncthreads();
  cuda::pdl_wait();
  find_rows(params, first, tally);
  if (blockIdx.x == 0) return list_groups(work, tally, counters + 2 * experts);
  // The order of an expert's rows varies from run to run, and no result depends on it.
  for (int slot = first + threadIdx.x; slot < last; slot += blockDim.x) {
    const int expert = params.expert(slot);
    const int row = expert < 0 ? -1 : static_cast<int>(atomicAdd(tally.next_row + expert, 1));
    work.dispatch.row_of_slot[slot] = row;
    if (row >= 0) work.dispatch.token_of_row[row] = work.top_k.divide(slot);
  }
}

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kMaxThreads, 2) dispatch_kernel(const __grid_constant__ Work work) {
  cuda::pdl_launch_dependents();
  if (blockIdx.x <= work.sorters) return sort_slots(work);
  RowQuantizer quantizer(work.to, work.team_shift);
  const int token = (static_cast<int>(blockIdx.x) - work.sorters - 1) * quantizer.teams() + quantizer.team();
  const bool live = token < work.params.tokens;
  cuda::pdl_wait();
  quantizer.quantize(live ? token : -1, [&](int pass) {
    return quantizer.load<kType, kAligned>(work.x, token * work.x.stride, pass, live);
  });
}

}  // namespace

void dispatch_tokens(const DeviceCall& call, const MoeParams& params, const Dispatch& dispatch, const FloatRows& x,
                     const CodeRows& to) {
  const int threads = params.slots() > 2 * kMaxThreads ? kMaxThreads : kMaxTeamLanes;
  const int64_t sorter_slots = round_up(ceil_div(params.slots(), kMaxSorters), threads);
  const Work work = {params,
                     dispatch,
                     x,
                     to,
                     static_cast<int>(ceil_div(params.slots(), sorter_slots)),
                     static_cast<int>(sorter_slots),
                     team_shift(params.tokens, to.columns, call.gpu()),
                     FastDivmod(static_cast<int>(params.top_k))};
  const cuda::LaunchConfig shape = {.blocks = 1 + work.sorters + ceil_div(params.tokens, threads >> work.team_shift),
                                    .threads = threads,
                                    .shared_bytes = static_cast<int>(2 * params.experts + cuda::kWarpSize) * 4,
                                    .max_shared_carveout = threads < kMaxThreads,
                                    .blocks_per_sm = 2};
  with_float_type(params.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    cuda::launch(x.aligned ? dispatch_kernel<kType, true> : dispatch_kernel<kType, false>, shape, call.stream(), work);
  });
}

}  // namespace narrows::sm90
