// Radix select in a cluster. Each CTA has a slice of the scores and builds a histogram of it, sends that to the others,
// and searches the sum. All scores here are the integers of fast_ordered_score.
#pragma once

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster_async.cuh"
#include "cuda/warp.cuh"
#include "ops/indexer/cuda/compact.cuh"

namespace narrows::indexer::sm90 {

inline constexpr int kBinBits = 12;

/// From `highest - span` to `highest`.
struct Interval {
  OrderedScore highest;
  uint32_t span;

  [[nodiscard]] __device__ __forceinline__ OrderedScore lowest() const { return highest - span; }
  [[nodiscard]] __device__ __forceinline__ bool contains(OrderedScore score) const { return highest - score <= span; }
};

// Two ways to put scores in bins. Bin 0 holds the highest.

/// Bins for all scores, which widen with the distance from a guess: that distance as a float, cut to 6 fraction bits.
/// So no pass is needed to find the scores' range, and scores that lie close together are still told apart.
struct BinsAround {
  static constexpr uint32_t kHalf = 1 << (kBinBits - 1);
  static constexpr int kDroppedBits = 17;
  /// Added to the distance, so that the low five bits of the exponent count from 0.
  static constexpr uint32_t kBias = 2;

  OrderedScore guess;

  [[nodiscard]] __device__ __forceinline__ bool contains(OrderedScore) const { return true; }

  [[nodiscard]] __device__ __forceinline__ uint32_t bin(OrderedScore score) const {
    const uint32_t step = (float_bits(__uint2float_rz(__usad(score, guess, kBias))) >> kDroppedBits) % kHalf;
    return step ^ (score >= guess ? kHalf - 1 : kHalf);
  }

  /// For a bin that is not empty.
  [[nodiscard]] __device__ __forceinline__ Interval interval(uint32_t bin) const {
    const uint32_t bits = float_bits(float{kBias}) + ((bin ^ (bin < kHalf ? kHalf - 1 : kHalf)) << kDroppedBits);
    const uint32_t nearest = __float2uint_ru(bits_float(bits)) - kBias;
    const uint32_t span = __float2uint_ru(bits_float(bits + (1 << kDroppedBits))) - kBias - 1 - nearest;
    const OrderedScore edge = bin < kHalf ? guess + nearest : guess - nearest;
    const uint32_t fitting = min(span, bin < kHalf ? ~edge : edge);
    return {bin < kHalf ? edge + fitting : edge, fitting};
  }
};

/// Bins of equal width in an interval.
struct BinsWithin {
  Interval all;
  int shift;

  __device__ __forceinline__ static BinsWithin of(Interval all) {
    return {all, max(32 - kBinBits - __clz(all.span), 0)};
  }

  [[nodiscard]] __device__ __forceinline__ bool contains(OrderedScore score) const { return all.contains(score); }
  [[nodiscard]] __device__ __forceinline__ uint32_t bin(OrderedScore score) const {
    return (all.highest - score) >> shift;
  }
  [[nodiscard]] __device__ __forceinline__ Interval interval(uint32_t bin) const {
    return {all.highest - (bin << shift), min(all.span - (bin << shift), (1U << shift) - 1)};
  }
};

/// A number of scores in the whole cluster, and in the CTAs before this one.
struct Count {
  uint32_t all;
  uint32_t earlier;

  __device__ __forceinline__ Count operator+(Count other) const { return {all + other.all, earlier + other.earlier}; }
  __device__ __forceinline__ Count operator-(Count other) const { return {all - other.all, earlier - other.earlier}; }
};

/// An interval that holds the k-th largest score.
struct alignas(16) Cut {
  Interval interval;
  Count above;
  Count inside;
};

/// All threads of the cluster make the same calls. A CTA waits for all that is sent to it, so it may exit at any time
/// between them.
template <int kThreads, int kCluster>
class ClusterSelect {
  /// A coarse bin is the sum of this many bins, and there are as many of them.
  static constexpr int kFanOut = 64;
  static_assert(kFanOut * kFanOut == 1 << kBinBits);
  /// A pass has two exchanges, and a CTA may be one pass ahead of another.
  static constexpr int kInboxes = 4;
  /// So few scores are sent whole, and each CTA ranks them with four threads for each.
  static constexpr int kMaxGathered = 4 * cuda::kWarpSize;
  static_assert(kThreads == 4 * kMaxGathered);

  struct alignas(16) Histogram {
    uint32_t coarse_bins[kFanOut];
    uint32_t bins[kFanOut * kFanOut];
  };

  /// Each CTA's running totals of kFanOut bins.
  struct alignas(16) Inbox {
    uint32_t totals[kCluster][kFanOut];
  };

 public:
  struct Shared {
    /// While one is searched, the other is cleared.
    Histogram histograms[2];
    Inbox inboxes[kInboxes];
    uint4 gathered[kMaxGathered / 4];  // In the order of ranks, and then zeros.
    uint64_t arrived[kInboxes + 1];    // The last is for `gathered`.
    uint32_t sent;
    OrderedScore kth;
    Cut cut;
  };

  /// By the threads from `first_thread` on. A __syncthreads and a cluster barrier must follow.
  __device__ __forceinline__ static void prepare(Shared& shared, int first_thread) {
    if (const uint32_t own = threadIdx.x - first_thread; own < cuda::kWarpSize) {
      if (own <= kInboxes) cuda::Mbarrier{cuda::shared_address(shared.arrived)}[own].init(1);
      if (own == 0) shared.sent = shared.kth = 0;
      shared.gathered[own] = {};
      __threadfence_block();
      cuda::fence_barrier_init();
    }
    clear(shared.histograms[0], first_thread);
  }

  __device__ __forceinline__ explicit ClusterSelect(Shared& shared) : shared_(shared) {}

  /// One pass. `above` counts the scores that lie above all bins. With those in the bins, they must be at least `k`.
  template <class Buffer, class Bins>
  __device__ __forceinline__ Cut narrow(const Buffer& buffer, const Bins& bins, Count above, uint32_t k) {
    Histogram& histogram = shared_.histograms[pass_ % 2];
    buffer.for_each([&](const auto& scores) {
      bool has_any = false;
#pragma unroll
      for (const OrderedScore score : scores) has_any |= bins.contains(score);
      if (!has_any) return;
#pragma unroll
      for (const OrderedScore score : scores) {
        if (!bins.contains(score)) continue;
        atomicAdd(histogram.bins + bins.bin(score), 1);
        atomicAdd(histogram.coarse_bins + bins.bin(score) / kFanOut, 1);
      }
    });
    __syncthreads();
    if (warp_ < kCluster) {
      const int inbox = pass_ % 2 * 2;
      send(histogram.coarse_bins, inbox);
      const uint32_t coarse = receive(inbox, k - above.all);
      send(histogram.bins + coarse * kFanOut, inbox + 1);
      above = above + total_before(inbox, coarse);
      const uint32_t bin = receive(inbox + 1, k - above.all);
      const Count before = total_before(inbox + 1, bin);
      const Cut cut{bins.interval(coarse * kFanOut + bin), above + before, total_before(inbox + 1, bin + 1) - before};
      if (threadIdx.x == 0) shared_.cut = cut;
    } else {
      clear(shared_.histograms[1 - pass_ % 2], kCluster * cuda::kWarpSize);
    }
    ++pass_;
    __syncthreads();
    return shared_.cut;
  }

  /// A cut whose scores are all among the best k, or else all equal. It may be called once.
  template <class Buffer>
  __device__ __forceinline__ Cut find(const Buffer& buffer, OrderedScore guess, uint32_t k) {
    Cut cut = narrow(buffer, BinsAround{guess}, {}, k);
#pragma unroll 1
    while (cut.above.all + cut.inside.all > k && cut.interval.span > 0) {
      if (cut.inside.all <= kMaxGathered) return finish(buffer, cut, k);
      cut = narrow(buffer, BinsWithin::of(cut.interval), cut.above, k);
    }
    return cut;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ cuda::Mbarrier arrived(int inbox) const {
    return {cuda::shared_address(shared_.arrived + inbox)};
  }

  __device__ __forceinline__ static uint32_t lane() { return threadIdx.x % cuda::kWarpSize; }
  __device__ __forceinline__ static uint32_t rank() { return blockIdx.x % kCluster; }

  __device__ __forceinline__ static void clear(Histogram& histogram, int first_thread) {
#pragma unroll 1
    for (int i = threadIdx.x - first_thread; i < sizeof(Histogram) / sizeof(uint4); i += kThreads - first_thread) {
      reinterpret_cast<uint4*>(&histogram)[i] = {};
    }
  }

  /// Narrows a cut of few scores down to the k-th, in one exchange where a pass takes two.
  template <class Buffer>
  __device__ __forceinline__ Cut finish(const Buffer& buffer, const Cut& cut, uint32_t k) {
    const cuda::Mbarrier done = arrived(kInboxes);
    if (threadIdx.x == 0) done.arrive_and_expect_tx(4 * cut.inside.all);
    buffer.for_each([&](const auto& scores) {
      const uint32_t inside = bits_where(scores, [&](OrderedScore score) { return cut.interval.contains(score); });
      if (inside == 0) return;
      uint32_t to =
          cuda::shared_address(shared_.gathered) + 4 * (cut.inside.earlier + atomicAdd(&shared_.sent, __popc(inside)));
      for_each_bit(inside, [&](int bit) {
        OrderedScore score = scores[0];
#pragma unroll
        for (int i = 1; i < kGroupKeys; ++i) score = bit == i ? scores[i] : score;
#pragma unroll
        for (int rank = 0; rank < kCluster; ++rank) {
          cuda::st_async_word(cuda::map_shared_rank(to, rank), score, {cuda::map_shared_rank(done.address, rank)});
        }
        to += 4;
      });
    });
    done.wait(0);

    // The k-th is the largest score that enough others reach.
    if (warp_ * (cuda::kWarpSize / 4) < cut.inside.all) {
      const OrderedScore own = reinterpret_cast<const OrderedScore*>(shared_.gathered)[threadIdx.x / 4];
      uint32_t reaching = 0;
#pragma unroll 1
      for (uint32_t first = 0; first < cut.inside.all; first += 16) {
        const uint4 four = shared_.gathered[first / 4 + threadIdx.x % 4];
        reaching +=
            uint32_t{four.x >= own} + uint32_t{four.y >= own} + uint32_t{four.z >= own} + uint32_t{four.w >= own};
      }
      reaching += __shfl_xor_sync(cuda::kFullMask, reaching, 1);
      reaching += __shfl_xor_sync(cuda::kFullMask, reaching, 2);
      const OrderedScore best = __reduce_max_sync(cuda::kFullMask, reaching >= k - cut.above.all ? own : 0);
      if (lane() == 0) atomicMax(&shared_.kth, best);
    }
    __syncthreads();

    // Four counts, a byte each: of larger and of equal scores, in all CTAs and in the earlier ones.
    const OrderedScore kth = shared_.kth;
    const uint4 four = shared_.gathered[lane()];
    const OrderedScore scores[] = {four.x, four.y, four.z, four.w};
    uint32_t counts = 0;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t place = 4 * lane() + i;
      const uint32_t one = place < cut.inside.earlier ? 0x101 : uint32_t{place < cut.inside.all};
      if (scores[i] >= kth) counts += scores[i] == kth ? one << 16 : one;
    }
    counts = __reduce_add_sync(cuda::kFullMask, counts);
    return {{kth, 0}, cut.above + Count{counts & 0xFFU, counts >> 8 & 0xFFU}, {counts >> 16 & 0xFFU, counts >> 24}};
  }

  /// Warp r sends the running totals of kFanOut bins to rank r. Each of its first 16 lanes has four.
  __device__ __forceinline__ void send(const uint32_t* counts, int inbox) const {
    constexpr int kLanes = kFanOut / 4;
    const uint4 own = reinterpret_cast<const uint4*>(counts)[lane() % kLanes];
    if (threadIdx.x == 0) arrived(inbox).arrive_and_expect_tx(sizeof(Inbox));
    uint32_t sum = own.x + own.y + own.z + own.w;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const uint32_t lower = __shfl_up_sync(cuda::kFullMask, sum, distance);
      if (lane() >= distance) sum += lower;
    }
    if (lane() >= kLanes) return;
    cuda::st_async(
        cuda::map_shared_rank(cuda::shared_address(shared_.inboxes[inbox].totals[rank()] + 4 * lane()), warp_),
        {sum - own.w - own.z - own.y, sum - own.w - own.z, sum - own.w, sum},
        {cuda::map_shared_rank(arrived(inbox).address, warp_)});
  }

  /// The bin that brings the cluster's running total up to `k`.
  __device__ __forceinline__ uint32_t receive(int inbox, uint32_t k) const {
    arrived(inbox).wait(pass_ / 2 % 2);
    uint2 all{};
#pragma unroll
    for (int from = 0; from < kCluster; ++from) {
      const uint2 two = reinterpret_cast<const uint2*>(shared_.inboxes[inbox].totals[from])[lane()];
      all = {all.x + two.x, all.y + two.y};
    }
    return __reduce_add_sync(cuda::kFullMask, uint32_t{all.x < k} + uint32_t{all.y < k}) % kFanOut;
  }

  __device__ __forceinline__ Count total_before(int inbox, uint32_t bin) const {
    const uint32_t of_rank = bin > 0 && lane() < kCluster ? shared_.inboxes[inbox].totals[lane()][bin - 1] : 0;
    return {__reduce_add_sync(cuda::kFullMask, of_rank),
            __reduce_add_sync(cuda::kFullMask, lane() < rank() ? of_rank : 0)};
  }

  Shared& shared_;
  /// Through a shuffle, so that the compiler knows that a warp's lanes agree.
  const int warp_ = __shfl_sync(cuda::kFullMask, threadIdx.x / cuda::kWarpSize, 0);
  uint32_t pass_ = 0;
};

}  // namespace narrows::indexer::sm90
