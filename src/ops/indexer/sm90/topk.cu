// The top-k kernel for few rows. A cluster shares a row, and each CTA takes a contiguous slice of its groups.
//
// A thread holds one group of 8 scores in registers through all passes. If a slice has more groups than the CTA has
// threads, one pass over the group maxima first gives a threshold, and only the groups that reach it are loaded.
#include "cuda/sm90/cluster_async.cuh"
#include "ops/indexer/cuda/compact.cuh"
#include "ops/indexer/cuda/topk_task.cuh"
#include "ops/indexer/sm90/cluster_select.cuh"
#include "ops/indexer/sm90/launch.h"

namespace narrows::indexer::sm90 {
namespace {

constexpr int kThreads = 512;

struct Group {
  static constexpr int kLength = kGroupKeys;

  OrderedScore scores[kLength];
  int first_index;
};

/// A CTA's groups of an array: those listed, or else those from `first_group` on. An incomplete last one
/// is padded with NaN, which loses to every score, even in a tie.
class GroupBuffer {
 public:
  using ThreadFragment = Group;

  __device__ __forceinline__ GroupBuffer(const float* array, const int* listed, int first_group, int scores)
      : size(scores), array_(array), listed_(listed), first_group_(first_group) {
    if (kGroupKeys * static_cast<int>(threadIdx.x) < size) own_ = load(threadIdx.x);
  }

  [[nodiscard]] __device__ __forceinline__ Group load_fragment(int first) const {
    return first < kGroupKeys * kThreads ? own_ : load(first / kGroupKeys);
  }

  /// Calls visit(scores) for each of this thread's groups.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 1
    for (int first = kGroupKeys * threadIdx.x; first < size; first += kGroupKeys * kThreads) {
      visit(load_fragment(first).scores);
    }
  }

  int size;

 private:
  [[nodiscard]] __device__ __forceinline__ Group load(uint32_t number) const {
    __builtin_assume(__isGlobal(array_));
    Group group;
    group.first_index = (listed_ == nullptr ? first_group_ + number : listed_[number]) * kGroupKeys;
    float scores[kGroupKeys];
    load_four(scores, array_ + group.first_index);
    load_four(scores + 4, array_ + group.first_index + 4);
#pragma unroll
    for (int i = 0; i < kGroupKeys; ++i) group.scores[i] = fast_ordered_score(scores[i]);
    if (const uint32_t count = size - number * kGroupKeys; count < kGroupKeys) {
#pragma unroll
      for (int i = 1; i < kGroupKeys; ++i) group.scores[i] = i < count ? group.scores[i] : 0;
    }
    return group;
  }

  const float* array_;
  const int* listed_;
  int first_group_;
  Group own_{};
};

using Compact = BlockCompact<kThreads>;

/// A CTA's part of a task.
struct alignas(16) Slice {
  const float* scores;
  const float* group_max;
  int first_group;
  int size;    // In scores.
  int maxima;  // Of the slice's groups, if `by_groups`.
  int k;
  int sample_step;
  int last_group;  // Of the whole row. Its maximum is not used, since it may include keys that the row cannot see.
  int newest;
  bool selects;  // Otherwise the first k are the result.
  bool by_groups;

  template <int kCluster>
  __device__ __forceinline__ static Slice of(const IndexerChunk& chunk, TopKTask task) {
    const float* scratch = chunk.scratch_of(task.row);
    const float* group_max = scratch + chunk.layout.scratch.group_max;
    const int visible = task.visible(chunk);
    // A source call's candidates are its groups, without the newest.
    const uint32_t length = task.for_candidates ? max(visible - 1, 0) >> 3 : visible;
    const int k = min(task.k(chunk), static_cast<int>(length));
    const uint32_t groups = (length + kGroupKeys - 1) / kGroupKeys;
    // Whole groups of maxima, so that those are aligned too.
    const uint32_t share = (groups + kCluster * kGroupKeys - 1) / (kCluster * kGroupKeys) * kGroupKeys;
    const uint32_t first = blockIdx.x % kCluster * share;
    const auto own = [&](uint32_t total, uint32_t unit) {
      return static_cast<int>(min(total - min(first * unit, total), share * unit));
    };
    const bool selects = 0 < k && k < length;
    return {.scores = task.for_candidates ? group_max : scratch,
            .group_max = group_max,
            .first_group = static_cast<int>(first),
            .size = own(length, kGroupKeys),
            .maxima = own(groups - 1, 1),
            .k = k,
            .sample_step = visible >> 9,
            .last_group = static_cast<int>(groups) - 1,
            .newest = task.newest(chunk, visible),
            .selects = selects,
            .by_groups = selects && !task.for_candidates && share > kThreads && groups > 2 * k};
  }
};

/// The groups of a slice whose maximum reaches `threshold`, or all of them if those do not fit in `listed`.
__device__ __forceinline__ GroupBuffer list_groups(const Slice& slice, const GroupBuffer& maxima,
                                                   OrderedScore threshold, Compact& compact, int* listed,
                                                   int capacity) {
  const auto append = [&](int out_index, uint32_t kept, const Group& group) {
    for_each_bit(kept, [&](int i) { listed[out_index++] = group.first_index + i; });
  };
  const int count = compact.compact(maxima, 0, capacity - 1, append, [&](const auto& scores) {
    return Compact::Marks{bits_where(scores, [&](OrderedScore score) { return score >= threshold; }), 0};
  });
  const bool fits = count != kOverflow;
  if (threadIdx.x == 0 && fits) listed[count] = slice.last_group;
  __syncthreads();
  const int skipped = fits ? slice.maxima - count : 0;
  return {slice.scores, fits ? listed : nullptr, slice.first_group, slice.size - skipped * kGroupKeys};
}

__device__ __forceinline__ void write_result(const IndexerChunk& chunk, const float* scores, const TopKOutput& output,
                                             int out_index, int index) {
  output.indices[out_index] = output.key(chunk, index);
  if (output.scores != nullptr) output.scores[out_index] = scores[index];
}

/// Writes this CTA's part of the best k. Either all of the cut's scores are kept, or they are equal and the first are.
__device__ __forceinline__ void write_results(const IndexerChunk& chunk, const float* scores, const TopKOutput output,
                                              const GroupBuffer& buffer, const Cut& cut, int k, Compact& compact) {
  const uint32_t wanted = k - cut.above.all;
  const bool has_ties = wanted < cut.inside.all;
  const OrderedScore bound = cut.interval.lowest() - (has_ties ? 0 : 1);
  const uint32_t taken = min(cut.inside.earlier, wanted);
  const int first_out = cut.above.earlier + taken;
  const bool is_plain = output.scores == nullptr && output.given == nullptr;
  const auto write = [&](int out_index, uint32_t kept, const Group& group) {
    out_index += first_out;
    if (is_plain) {
      for_each_bit(kept, [&](int i) { output.indices[out_index++] = group.first_index + output.offset + i; });
    } else {
      for_each_bit(kept, [&](int i) { write_result(chunk, scores, output, out_index++, group.first_index + i); });
    }
  };
  compact.compact(buffer, wanted - taken, k - first_out, write, [&](const auto& ordered) {
    Compact::Marks marks{bits_where(ordered, [&](OrderedScore score) { return score > bound; }), 0};
    if (has_ties) marks.tied = bits_where(ordered, [&](OrderedScore score) { return score == bound; });
    return marks;
  });
}

/// `list_length` groups fit in dynamic shared memory.
template <int kCluster>
__global__ void __launch_bounds__(kThreads, 2)
    cluster_topk_kernel(const __grid_constant__ IndexerChunk chunk, const int list_length) {
  using Select = ClusterSelect<kThreads, kCluster>;
  extern __shared__ int listed[];
  __shared__ struct {
    typename Select::Shared select;
    cuda::BlockScan::Storage scan;
    Slice slice;
    TopKOutput output;
  } storage;
  cuda::pdl_launch_dependents();
  auto& shared = *pin_in_register(&storage);
  // The kernel often starts only as the scoring kernel ends, so its warps share the prologue.
  const TopKTask task = TopKTask::of(chunk, blockIdx.x / kCluster);
  if (threadIdx.x >= 2 * cuda::kWarpSize) Select::prepare(shared.select, 2 * cuda::kWarpSize);
  __syncwarp();
  cuda::cluster_arrive();
  if (threadIdx.x == 0) shared.slice = Slice::of<kCluster>(chunk, task);
  if (threadIdx.x == cuda::kWarpSize) shared.output = TopKOutput::of(chunk, task);
  __syncthreads();
  cuda::cluster_wait();
  const Slice& slice = shared.slice;
  const TopKOutput& output = shared.output;
  const int k = slice.k;
  const int thread = blockIdx.x % kCluster * kThreads + threadIdx.x;
  // The best of 32 group maxima is a fair guess at the k-th score.
  const float* sample = slice.group_max + slice.sample_step * (threadIdx.x % cuda::kWarpSize * 2 + 1);
  const bool by_groups = slice.by_groups;
  const float* first_array = by_groups ? slice.group_max : slice.scores;
  const int first_group = by_groups ? slice.first_group / kGroupKeys : slice.first_group;
  const int first_size = by_groups ? slice.maxima : slice.size;
  const bool selects = slice.selects;
  cuda::pdl_wait();

  if (!selects) {
#pragma unroll 1
    for (int index = thread; index < k; index += kCluster * kThreads)
      write_result(chunk, slice.scores, output, index, index);
    return output.pad(k, slice.newest, thread, kCluster * kThreads);
  }
  __builtin_assume(__isGlobal(sample));
  const float sampled = *sample;
  GroupBuffer buffer(first_array, nullptr, first_group, first_size);
  output.prefetch_given(chunk);
  OrderedScore guess = __reduce_max_sync(cuda::kFullMask, fast_ordered_score(sampled));
  Select select(shared.select);
  Compact compact(shared.scan);
  if (by_groups) {
    guess = select.narrow(buffer, BinsAround{guess}, {}, k).interval.lowest();
    buffer = list_groups(slice, buffer, guess, compact, listed, list_length);
  }
  const Cut cut = select.find(buffer, guess, k);

  write_results(chunk, slice.scores, output, buffer, cut, k, compact);
  if (task.for_candidates) output.pad(k, slice.newest, thread, kCluster * kThreads);
}

}  // namespace

void select_topk_in_clusters(const DeviceCall& call, const IndexerChunk& chunk) {
  const int size = topk_cluster_size(chunk, call.gpu());
  if (size == 1) return select_topk(call, chunk);
  const int list_length = TopKCapacity::list_length(chunk.params.topk);
  cuda::launch(
      size == 8 ? cluster_topk_kernel<8> : cluster_topk_kernel<4>,
      {.blocks = chunk.tasks() * size, .threads = kThreads, .shared_bytes = 4 * list_length, .cluster_size = size},
      call.stream(), chunk, list_length);
}

}  // namespace narrows::indexer::sm90
