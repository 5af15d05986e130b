// Exact top-k in one CTA: the indices of the k best scores of an array, with ties going to the lower index.
//
// Threshold pre-filter. Split the array into about 4 · k buckets. The k-th largest bucket maximum is a lower bound on
// the k-th score, and usually few more than k scores reach it. Those survivors are compacted into shared memory, with
// one comparison a score, and only they go on to radix select. If too many survive, as when scores tie, radix select
// runs on the array itself.
#pragma once

#include "cuda/shared_memory.cuh"
#include "ops/indexer/cuda/compact.cuh"

namespace narrows::indexer {

struct ScoreArray {
  const float* scores;
  int length;
  /// If not null, the maximum of each group of 8. That of the last group is not used, since it may include keys that
  /// the row cannot see.
  const float* group_max;
};

/// All threads of the CTA make the same calls, and get the same results.
template <int kThreads>
class BlockTopK {
 public:
  struct Shared {
    typename RadixSelect<kThreads>::Shared select;
    cuda::BlockScan::Storage scan;
  };

  __device__ __forceinline__ BlockTopK(Shared& shared, float* buffers, TopKCapacity capacity)
      : select_(shared.select), compact_(shared.scan), scores_(buffers), capacity_(capacity) {}

  /// Selects the best `k` scores, or all if there are fewer, and returns their number. They go to `write` as in
  /// BlockCompact, in ascending order of index.
  template <class Write>
  __device__ __forceinline__ int run(const ScoreArray& array, int k, Write write) {
    if (k == 0) return 0;
    const SharedScores survivors{scores_, indices(), collect_survivors(array, k)};
    const ScoreRange range = select_.reduce_range({threshold_, fast_ordered_score(top_)});
    const Pivot pivot = survivors.size <= k ? Pivot{} : select_.find(survivors, range, k, k);
    return max(compact_.compact_from_pivot(survivors, pivot, k, write), 0);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int* indices() const {
    return reinterpret_cast<int*>(scores_) + capacity_.survivors;
  }
  [[nodiscard]] __device__ __forceinline__ int* groups() const { return indices() + capacity_.survivors; }

  /// A threshold may keep somewhat more than k scores, which usually saves a histogram pass.
  __device__ __forceinline__ static int with_slack(int k) { return k + k / 16 + kGroupKeys; }

  /// Compacts a superset of the top k into shared memory, and returns its size.
  __device__ __forceinline__ int collect_survivors(const ScoreArray& array, int k) {
    GlobalScores buffer{array.scores, nullptr, array.length};
    if (array.length > capacity_.survivors) {
      // The k best scores lie in the k groups with the best maxima. With few more than k groups, that would give too
      // low a threshold, so the scores are read directly.
      const int last_group = (array.length - 1) >> 3;
      const GlobalScores group_max{array.group_max, nullptr, last_group};
      const bool by_groups =
          array.group_max != nullptr && capacity_.groups > 0 && last_group > k + k / 2 + k / 8 + kGroupKeys;
      find_threshold({by_groups ? array.group_max : array.scores, nullptr, by_groups ? last_group : array.length}, k);
      if (by_groups)
        buffer = {array.scores, groups(), array.length - (last_group - collect_groups(group_max, k)) * kGroupKeys};
    }
    const auto write = [&](int out_index, uint32_t kept, const GlobalScores::ThreadFragment& fragment) {
      append_survivors(out_index, kept, fragment);
    };
    const float threshold = score_of_fast_ordered(threshold_);
    const int count =
        is_nan(threshold) ? kOverflow : compact_.compact_from_threshold(buffer, threshold, capacity_.survivors, write);
    if (count != kOverflow) return count;
    const Pivot pivot = buffer.size <= capacity_.survivors ? Pivot{} : raise_threshold(buffer, k);
    return max(compact_.compact_from_pivot(buffer, pivot, capacity_.survivors, write), 0);
  }

  __device__ __forceinline__ void append_survivors(int out_index, uint32_t kept,
                                                   const GlobalScores::ThreadFragment& fragment) {
    uint32_t score_address = cuda::shared_address(scores_ + out_index);
    uint32_t index_address = cuda::shared_address(indices() + out_index);
#pragma unroll
    for (int i = 0; i < fragment.kLength; ++i) {
      cuda::append_shared_if(kept & 1U << i, score_address, fragment.scores[i], index_address, fragment.index(i));
      top_ = fmaxf(top_, fragment.scores[i]);
    }
  }

  /// Lists the groups whose maximum reaches the threshold, and returns their number. It then appends the last group,
  /// without counting it.
  __device__ __forceinline__ int collect_groups(const GlobalScores& group_max, int k) {
    const int capacity = capacity_.groups - 1;
    const float threshold = score_of_fast_ordered(threshold_);
    int count = is_nan(threshold)
                    ? kOverflow
                    : compact_.compact_indices(group_max.scores, group_max.size, threshold, capacity, groups());
    if (count == kOverflow) {
      const auto write = [&](int out_index, uint32_t kept, const GlobalScores::ThreadFragment& fragment) {
#pragma unroll 1
        for (; kept != 0; kept &= kept - 1) groups()[out_index++] = fragment.index(0) + __ffs(kept) - 1;
      };
      count = max(compact_.compact_from_pivot(group_max, raise_threshold(group_max, k), capacity, write), 0);
    }
    if (threadIdx.x == 0) groups()[count] = group_max.size;
    __syncthreads();
    return count;
  }

  /// The fallback when too many scores reach the threshold: radix select on the buffer in global memory.
  __device__ __forceinline__ Pivot raise_threshold(const GlobalScores& buffer, int k) {
    ScoreRange range;
    for_each_score<kThreads>(buffer, [&](OrderedScore ordered, bool exists) {
      if (exists) range.include(ordered);
    });
    range.lowest = max(range.lowest, threshold_);
    const Pivot pivot = select_.find(buffer, select_.reduce_range(range), k, with_slack(k));
    threshold_ = pivot.lowest;
    return pivot;
  }

  /// The pre-filter. Buckets are strided, since neighbouring keys often score alike. Their maxima borrow the survivors'
  /// memory.
  __device__ __forceinline__ void find_threshold(const GlobalScores& all, int k) {
    constexpr int kScoresPerIteration = 4 * kThreads;
    const int end = all.size & -4;
    const int capacity = 2 * capacity_.survivors;
    const int buckets = min(end, capacity < kScoresPerIteration ? capacity : capacity & -kScoresPerIteration);
    ScoreRange range;
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < buckets; first += kScoresPerIteration) {
      const float4 best = max_of_four_buckets(all.address(first), end - first, buckets);
      *reinterpret_cast<float4*>(scores_ + first) = best;
#pragma unroll
      for (const float score : {best.x, best.y, best.z, best.w}) range.include(fast_ordered_score(score));
    }
    const SharedScores bucket_max{scores_, nullptr, buckets};
    threshold_ = select_.find(bucket_max, select_.reduce_range(range), k, with_slack(k)).lowest;
  }

  __device__ __forceinline__ static float4 max_of_four_buckets(const float* scores, int length, int stride) {
    constexpr int kInFlight = 7;
    float4 best = *reinterpret_cast<const float4*>(scores);
    if (2 * stride >= length) return stride < length ? accumulate_max<1>(best, scores, stride, length, stride) : best;
#pragma unroll 1
    for (int at = stride; at < length; at += kInFlight * stride) {
      best = accumulate_max<kInFlight>(best, scores, at, length, stride);
    }
    return best;
  }

  template <int kInFlight>
  __device__ __forceinline__ static float4 accumulate_max(float4 best, const float* scores, int at, int length,
                                                          int stride) {
    float4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      loaded[i] = *reinterpret_cast<const float4*>(scores + (at + i * stride < length ? at + i * stride : at));
    }
#pragma unroll
    for (const float4& four : loaded) {
      best = {fmaxf(best.x, four.x), fmaxf(best.y, four.y), fmaxf(best.z, four.z), fmaxf(best.w, four.w)};
    }
    return best;
  }

  RadixSelect<kThreads> select_;
  BlockCompact<kThreads> compact_;
  float* const scores_;
  const TopKCapacity capacity_;
  OrderedScore threshold_ = 0;
  float top_ = NAN;  // An upper bound on the survivors that this thread has appended.
};

}  // namespace narrows::indexer
