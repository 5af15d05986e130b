// Finds the grade that divides the best of a list from the rest, by histograms of ever narrower ranges.
#pragma once

#include "cuda/scan.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/sm90/grades.cuh"

namespace narrows::sm90 {

struct GradeRange {
  OrderedScore lowest = kMaxOrderedScore;
  OrderedScore highest = 0;

  __device__ __forceinline__ void include(OrderedScore grade) {
    lowest = min(lowest, grade);
    highest = max(highest, grade);
  }
};

/// Keeps the grades from `lowest` up. If `ties` is not zero, only the first so many of those that equal it.
struct Cut {
  OrderedScore lowest;
  uint32_t ties;
};

/// All threads of the block make the same calls, and get the same results.
template <int kThreads>
class CutFinder {
  static constexpr int kWarps = kThreads / cuda::kWarpSize;
  static constexpr int kBinBits = 10;
  static constexpr uint32_t kBins = 1 << kBinBits;
  /// A range that spans zero would make bins half a binade wide. So the first histogram reaches only four binades down.
  static constexpr int kWidestFirstShift = 15;

  /// Bins run down from the highest grade. A band counts 32 of them. The last of each takes what is out of range.
  struct alignas(16) Histogram {
    uint32_t bands[cuda::kWarpSize + 1];
    uint32_t bins[kBins + 1];
  };

  /// A bin or a band, the grades before it, and the grades in it.
  struct Bin {
    uint32_t number;
    uint32_t before;
    uint32_t inside;
  };

 public:
  struct Shared {
    /// One is filled, slow warps may still search the one before it, and the next is emptied. So one barrier will do.
    Histogram histograms[3];
    uint2 of_warps[2][kWarps];
  };

  __device__ __forceinline__ explicit CutFinder(Shared& shared) : shared_(shared) { clear(0); }

  /// The range that covers those of all threads. It holds a barrier.
  __device__ __forceinline__ GradeRange join(GradeRange own) {
    const auto of_warp = [](OrderedScore lowest, OrderedScore highest) {
      return uint2{__reduce_min_sync(cuda::kFullMask, lowest), __reduce_max_sync(cuda::kFullMask, highest)};
    };
    const uint2 joined = of_warp(own.lowest, own.highest);
    uint2* of_warps = shared_.of_warps[join_turn_ ^= 1];
    if (lane() == 0) of_warps[threadIdx.x / cuda::kWarpSize] = joined;
    __syncthreads();
    const uint2 other = of_warps[lane() % kWarps];
    const uint2 all = of_warp(other.x, other.y);
    return {all.x, all.y};
  }

  /// A cut that keeps from `wanted` to `most` grades. None lies above the range, and at least `wanted` lie in it,
  /// unless a bad plan left the scores unwritten.
  template <class Listed>
  __device__ __forceinline__ Cut find(const Listed& listed, GradeRange range, uint32_t wanted, uint32_t most) {
    if (range.lowest >= range.highest) return {range.lowest, wanted};
#pragma unroll 1
    for (int widest = kWidestFirstShift;; widest = 32) {
      const uint32_t span = range.highest - range.lowest;
      const int shift = clamped(32 - kBinBits - __clz(span), 0, widest);
      const Bin bin = find_bin(count(listed, range.highest, shift), wanted);
      wanted -= bin.before;
      most -= bin.before;
      if (bin.number == kBins && span >> shift < kBins) return {range.lowest, 0};
      range.highest -= bin.number << shift;
      if (bin.number == kBins) continue;
      range.lowest = range.highest - min(range.highest - range.lowest, (1U << shift) - 1);
      if (bin.inside <= most) return {range.lowest, 0};
      if (range.lowest == range.highest) return {range.lowest, wanted};
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % cuda::kWarpSize; }

  __device__ __forceinline__ void clear(int turn) {
    auto* words = reinterpret_cast<uint4*>(&shared_.histograms[turn]);
#pragma unroll 1
    for (int i = threadIdx.x; i < sizeof(Histogram) / sizeof(uint4); i += kThreads) words[i] = {};
  }

  /// Bins are 2^shift grades wide. A grade above `highest` wraps round to a bin behind those of all others.
  template <class Listed>
  __device__ __forceinline__ const Histogram& count(const Listed& listed, OrderedScore highest, int shift) {
    Histogram& histogram = shared_.histograms[turn_];
    turn_ = turn_ == 2 ? 0 : turn_ + 1;
    clear(turn_);
    for_each_grade<kThreads>(listed, [&](OrderedScore grade, bool exists) {
      const uint32_t bin = exists ? min((highest - grade) >> shift, kBins) : kBins;
      atomicAdd(histogram.bins + bin, 1);
      atomicAdd(histogram.bands + bin / cuda::kWarpSize, 1);
    });
    __syncthreads();
    return histogram;
  }

  /// Each lane of a warp has a count, which follows the lower lanes' and `before` others. The number is 32 if they add
  /// up to less than `wanted`.
  __device__ __forceinline__ static Bin find_lane(uint32_t count, uint32_t before, uint32_t wanted) {
    const uint32_t sum = before + cuda::warp_inclusive_sum(count);
    const uint32_t below = __reduce_max_sync(cuda::kFullMask, sum < wanted ? sum : before);
    const uint32_t reaching = __reduce_min_sync(cuda::kFullMask, sum < wanted ? UINT32_MAX : sum);
    return {static_cast<uint32_t>(__popc(__ballot_sync(cuda::kFullMask, sum < wanted))), below, reaching - below};
  }

  /// The bin that holds grade number `wanted`, counting from 1, or bin number kBins. Every warp searches for itself.
  __device__ __forceinline__ static Bin find_bin(const Histogram& histogram, uint32_t wanted) {
    const Bin band = find_lane(histogram.bands[lane()], 0, wanted);
    const uint32_t first = band.number * cuda::kWarpSize;
    if (first == kBins) return {kBins, band.before, 0};
    const Bin bin = find_lane(histogram.bins[first + lane()], band.before, wanted);
    return {first + bin.number, bin.before, bin.inside};
  }

  Shared& shared_;
  int turn_ = 0;
  int join_turn_ = 0;
};

}  // namespace narrows::sm90
