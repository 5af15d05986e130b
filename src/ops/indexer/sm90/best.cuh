// Exact selection by one block: the places of the k best scores in an array, ties going to the earlier place.
//
// The k-th best among the maxima of some disjoint groups is a bar that at least k scores reach. With 4k groups, usually
// few more do. One comparison a score finds those contenders, and the exact search runs on them alone, in shared
// memory. Where too many reach the bar, as when scores tie, it runs on the array itself.
#pragma once

#include "cuda/shared_memory.cuh"
#include "ops/indexer/sm90/lister.cuh"

namespace narrows::sm90 {

struct ScoreArray {
  const float* scores;
  int length;
  /// If not null, the best of each octet but the last, which may hold keys that the row cannot see.
  const float* maxima;
};

/// The entries of a Selector's lists in shared memory.
struct ListRoom {
  int contenders;
  int octets;

  static ListRoom to_keep(int64_t wanted) {
    const auto room = [](int64_t usual) { return static_cast<int>(round_up(usual + 256, kOctet)); };
    return {room(2 * wanted), room(wanted + wanted / 4)};
  }

  [[nodiscard]] int bytes() const { return 4 * (2 * contenders + octets); }
};

/// All threads of the block make the same calls, and get the same results.
template <int kThreads>
class Selector {
 public:
  struct Shared {
    typename CutFinder<kThreads>::Shared finder;
    cuda::BlockScan::Storage scan;
  };

  __device__ __forceinline__ Selector(Shared& shared, float* lists, ListRoom room)
      : finder_(shared.finder), lister_(shared.scan), scores_(lists), room_(room) {}

  /// Finds the best `wanted` places, or all if there are fewer, and returns their number. They are in rising order of
  /// slots when write(slot, kept, share) gives the places of a share whose bits are set the slots from `slot` on.
  template <class Write>
  __device__ __forceinline__ int keep_best(const ScoreArray& array, int wanted, Write write) {
    if (wanted == 0) return 0;
    const ListedScores contenders{scores_, places(), list_contenders(array, wanted)};
    const GradeRange range = finder_.join({bar_, quick_grade(top_)});
    const Cut cut = contenders.positions <= wanted ? Cut{} : finder_.find(contenders, range, wanted, wanted);
    return max(lister_.list_kept(contenders, cut, wanted, write), 0);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int* places() const {
    return reinterpret_cast<int*>(scores_) + room_.contenders;
  }
  [[nodiscard]] __device__ __forceinline__ int* octets() const { return places() + room_.contenders; }

  /// A bar may let some more pass than it must, which usually spares a histogram.
  __device__ __forceinline__ static int with_slack(int wanted) { return wanted + wanted / 16 + kOctet; }

  /// Returns their number.
  __device__ __forceinline__ int list_contenders(const ScoreArray& array, int wanted) {
    ListedOctets listed{array.scores, nullptr, array.length};
    if (array.length > room_.contenders) {
      // The k best places lie in the k best octets. Among few octets, the bar would be too low.
      const int last_octet = (array.length - 1) >> 3;
      const ListedOctets maxima{array.maxima, nullptr, last_octet};
      const bool by_octets = array.maxima != nullptr && last_octet > wanted + wanted / 2 + wanted / 8 + kOctet;
      find_bar({by_octets ? array.maxima : array.scores, nullptr, by_octets ? last_octet : array.length}, wanted);
      if (by_octets)
        listed = {array.scores, octets(), array.length - (last_octet - list_octets(maxima, wanted)) * kOctet};
    }
    const auto write = [&](int slot, uint32_t kept, const ListedOctets::Share& share) {
      add_contenders(slot, kept, share);
    };
    const float bar = score_of_quick_grade(bar_);
    const int count = is_nan(bar) ? kTooMany : lister_.list_reaching(listed, bar, room_.contenders, write);
    if (count != kTooMany) return count;
    const Cut cut = listed.positions <= room_.contenders ? Cut{} : raise_bar(listed, wanted);
    return max(lister_.list_kept(listed, cut, room_.contenders, write), 0);
  }

  /// The compiler would branch round each pair of stores.
  __device__ __forceinline__ void add_contenders(int slot, uint32_t kept, const ListedOctets::Share& share) {
    uint32_t score_at = cuda::shared_address(scores_ + slot);
    uint32_t place_at = cuda::shared_address(places() + slot);
#pragma unroll
    for (int i = 0; i < share.kLength; ++i) {
      asm volatile(
          "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.shared.f32 [%0], %3;\n@p st.shared.b32 [%1], %4;\n"
          "@p add.u32 %0, %0, 4;\n@p add.u32 %1, %1, 4;\n}"
          : "+r"(score_at), "+r"(place_at)
          : "r"(kept & 1U << i), "f"(share.scores[i]), "r"(share.place(i))
          : "memory");
      top_ = fmaxf(top_, share.scores[i]);
    }
  }

  /// Lists the octets that reach the bar, and then the last one, which it does not count.
  __device__ __forceinline__ int list_octets(const ListedOctets& maxima, int wanted) {
    const int capacity = room_.octets - 1;
    const float bar = score_of_quick_grade(bar_);
    int count = is_nan(bar) ? kTooMany : lister_.list_places(maxima.scores, maxima.positions, bar, capacity, octets());
    if (count == kTooMany) {
      const auto write = [&](int slot, uint32_t kept, const ListedOctets::Share& share) {
#pragma unroll 1
        for (; kept != 0; kept &= kept - 1) octets()[slot++] = share.place(0) + __ffs(kept) - 1;
      };
      count = max(lister_.list_kept(maxima, raise_bar(maxima, wanted), capacity, write), 0);
    }
    if (threadIdx.x == 0) octets()[count] = maxima.positions;
    __syncthreads();
    return count;
  }

  __device__ __forceinline__ Cut raise_bar(const ListedOctets& listed, int wanted) {
    GradeRange range;
    for_each_grade<kThreads>(listed, [&](OrderedScore grade, bool exists) {
      if (exists) range.include(grade);
    });
    range.lowest = max(range.lowest, bar_);
    const Cut cut = finder_.find(listed, finder_.join(range), wanted, with_slack(wanted));
    bar_ = cut.lowest;
    return cut;
  }

  /// A group's members lie far apart, since neighbouring keys often score alike. The maxima take the room of the
  /// contenders' scores and places.
  __device__ __forceinline__ void find_bar(const ListedOctets& all, int wanted) {
    constexpr int kRound = 4 * kThreads;
    const int end = all.positions & -4;
    const int room = 2 * room_.contenders;
    const int groups = min(end, room < kRound ? room : room & -kRound);
    GradeRange range;
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < groups; first += kRound) {
      const float4 best = best_of_four_groups(all.address(first), end - first, groups);
      *reinterpret_cast<float4*>(scores_ + first) = best;
#pragma unroll
      for (const float score : {best.x, best.y, best.z, best.w}) range.include(quick_grade(score));
    }
    const ListedScores maxima{scores_, nullptr, groups};
    bar_ = finder_.find(maxima, finder_.join(range), wanted, with_slack(wanted)).lowest;
  }

  __device__ __forceinline__ static float4 best_of_four_groups(const float* scores, int length, int stride) {
    constexpr int kInFlight = 7;
    float4 best = *reinterpret_cast<const float4*>(scores);
    if (2 * stride >= length) return stride < length ? take_in<1>(best, scores, stride, length, stride) : best;
#pragma unroll 1
    for (int at = stride; at < length; at += kInFlight * stride) {
      best = take_in<kInFlight>(best, scores, at, length, stride);
    }
    return best;
  }

  template <int kInFlight>
  __device__ __forceinline__ static float4 take_in(float4 best, const float* scores, int at, int length, int stride) {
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

  CutFinder<kThreads> finder_;
  Lister<kThreads> lister_;
  float* const scores_;
  const ListRoom room_;
  OrderedScore bar_ = 0;
  float top_ = NAN;  // No contender that this thread has listed is higher.
};

}  // namespace narrows::sm90
