// Radix select in one CTA: it finds the k-th largest score of a buffer, with histograms over ever narrower ranges. All
// scores here are the integers of fast_ordered_score.
#pragma once

#include "cuda/scan.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/score_buffer.cuh"

namespace narrows::indexer {

struct ScoreRange {
  OrderedScore lowest = kMaxOrderedScore;
  OrderedScore highest = 0;

  __device__ __forceinline__ void include(OrderedScore ordered) {
    lowest = min(lowest, ordered);
    highest = max(highest, ordered);
  }
};

/// Keeps the scores from `lowest` up. If `ties` is not zero, it keeps only the first `ties` of those equal to `lowest`.
struct Pivot {
  OrderedScore lowest;
  uint32_t ties;
};

/// All threads of the CTA make the same calls, and get the same results.
template <int kThreads>
class RadixSelect {
  static constexpr int kWarps = kThreads / cuda::kWarpSize;
  static constexpr int kBinBits = 10;
  static constexpr uint32_t kBins = 1 << kBinBits;
  /// A range that spans zero would make each bin half a binade wide, and most scores would fall into a few. So the
  /// first histogram covers only the top four binades.
  static constexpr int kMaxFirstShift = 15;

  /// Bin 0 holds the highest scores. A coarse bin is the sum of 32 bins, so a warp finds a bin with two scans. The last
  /// element of each array takes the scores that are out of range.
  struct alignas(16) Histogram {
    uint32_t coarse_bins[cuda::kWarpSize + 1];
    uint32_t bins[kBins + 1];
  };

  /// A bin or a coarse bin, with the number of scores in all earlier bins and in this one.
  struct Bin {
    uint32_t number;
    uint32_t before;
    uint32_t inside;
  };

 public:
  struct Shared {
    /// Triple-buffered, so that a pass needs one barrier: while one is filled, slow warps may still search the previous
    /// one, and the next is cleared.
    Histogram histograms[3];
    uint2 of_warps[2][kWarps];
  };

  __device__ __forceinline__ explicit RadixSelect(Shared& shared) : shared_(shared) { clear(0); }

  /// The union of all threads' ranges. It contains a __syncthreads.
  __device__ __forceinline__ ScoreRange reduce_range(ScoreRange own) {
    const auto of_warp = [](OrderedScore lowest, OrderedScore highest) {
      return uint2{__reduce_min_sync(cuda::kFullMask, lowest), __reduce_max_sync(cuda::kFullMask, highest)};
    };
    const uint2 warp_range = of_warp(own.lowest, own.highest);
    uint2* of_warps = shared_.of_warps[range_buffer_ ^= 1];
    if (lane() == 0) of_warps[threadIdx.x / cuda::kWarpSize] = warp_range;
    __syncthreads();
    const uint2 other = of_warps[lane() % kWarps];
    const uint2 all = of_warp(other.x, other.y);
    return {all.x, all.y};
  }

  /// A pivot that keeps from `k` to `max_kept` scores. No score may lie above `range`, and at least `k` must lie in it.
  /// It still terminates if fewer do, as when a bad plan left the scores unwritten.
  template <class Buffer>
  __device__ __forceinline__ Pivot find(const Buffer& buffer, ScoreRange range, uint32_t k, uint32_t max_kept) {
    if (range.lowest >= range.highest) return {range.lowest, k};
#pragma unroll 1
    for (int max_shift = kMaxFirstShift;; max_shift = 32) {
      const uint32_t span = range.highest - range.lowest;
      const int shift = clamped(32 - kBinBits - __clz(span), 0, max_shift);
      const Bin bin = find_bin(build_histogram(buffer, range.highest, shift), k);
      k -= bin.before;
      max_kept -= bin.before;
      if (bin.number == kBins && span >> shift < kBins) return {range.lowest, 0};
      range.highest -= bin.number << shift;
      if (bin.number == kBins) continue;
      range.lowest = range.highest - min(range.highest - range.lowest, (1U << shift) - 1);
      if (bin.inside <= max_kept) return {range.lowest, 0};
      if (range.lowest == range.highest) return {range.lowest, k};
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % cuda::kWarpSize; }

  __device__ __forceinline__ void clear(int which) {
    auto* words = reinterpret_cast<uint4*>(&shared_.histograms[which]);
#pragma unroll 1
    for (int i = threadIdx.x; i < sizeof(Histogram) / sizeof(uint4); i += kThreads) words[i] = {};
  }

  /// Bins are 2^shift wide. A score above `highest` wraps around, and lands behind all the others.
  template <class Buffer>
  __device__ __forceinline__ const Histogram& build_histogram(const Buffer& buffer, OrderedScore highest, int shift) {
    Histogram& histogram = shared_.histograms[current_histogram_];
    current_histogram_ = current_histogram_ == 2 ? 0 : current_histogram_ + 1;
    clear(current_histogram_);
    for_each_score<kThreads>(buffer, [&](OrderedScore ordered, bool exists) {
      const uint32_t bin = exists ? min((highest - ordered) >> shift, kBins) : kBins;
      atomicAdd(histogram.bins + bin, 1);
      atomicAdd(histogram.coarse_bins + bin / cuda::kWarpSize, 1);
    });
    __syncthreads();
    return histogram;
  }

  /// Finds the lane whose `count` brings the running total, which starts at `before`, up to `k`. The number is 32 if
  /// none does.
  __device__ __forceinline__ static Bin find_lane(uint32_t count, uint32_t before, uint32_t k) {
    const uint32_t sum = before + cuda::warp_inclusive_sum(count);
    const uint32_t below = __reduce_max_sync(cuda::kFullMask, sum < k ? sum : before);
    const uint32_t reaching = __reduce_min_sync(cuda::kFullMask, sum < k ? UINT32_MAX : sum);
    return {static_cast<uint32_t>(__popc(__ballot_sync(cuda::kFullMask, sum < k))), below, reaching - below};
  }

  /// The bin of the k-th largest score, counting from 1, or bin kBins if that is out of range. Every warp searches for
  /// itself, which saves a barrier.
  __device__ __forceinline__ static Bin find_bin(const Histogram& histogram, uint32_t k) {
    const Bin coarse = find_lane(histogram.coarse_bins[lane()], 0, k);
    const uint32_t first = coarse.number * cuda::kWarpSize;
    if (first == kBins) return {kBins, coarse.before, 0};
    const Bin bin = find_lane(histogram.bins[first + lane()], coarse.before, k);
    return {first + bin.number, bin.before, bin.inside};
  }

  Shared& shared_;
  int current_histogram_ = 0;
  int range_buffer_ = 0;
};

}  // namespace narrows::indexer
