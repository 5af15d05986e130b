// Lists the places that pass a test, in rising order. Nothing depends on the order in which threads run.
#pragma once

#include "cuda/warp.cuh"
#include "ops/indexer/sm90/cut.cuh"

namespace narrows::sm90 {

inline constexpr int kTooMany = -1;

/// All threads of the block make the same calls. Each returns the length of its list, or kTooMany if that would pass
/// `capacity`. They take their scores in rounds, in which a thread has consecutive ones and a bit for each.
template <int kThreads>
class Lister {
 public:
  __device__ __forceinline__ explicit Lister(cuda::BlockScan::Storage& shared) : scan_(shared) {}

  /// Calls write(slot, kept, share), with the bits of `kept` set for the scores from `bar` up.
  template <class Write>
  __device__ __forceinline__ int list_reaching(const ListedOctets& listed, float bar, int capacity, Write write) {
    return list(listed, 0, capacity, write, [&](const auto& scores) {
      return Marks{bits_where(scores, [&](float score) { return score >= bar; }), 0};
    });
  }

  /// The same for those that a cut keeps.
  template <class Listed, class Write>
  __device__ __forceinline__ int list_kept(const Listed& listed, const Cut& cut, int capacity, Write write) {
    // Floats compare as their grades do, but for NaN.
    const float lowest = score_of_quick_grade(max(cut.lowest, quick_grade(-INFINITY)));
    return list(listed, cut.ties, capacity, write, [&](const auto& scores) {
      const uint32_t reaching = bits_where(scores, [&](float score) { return score >= lowest; });
      if (cut.lowest == 0) return cut.ties == 0 ? Marks{~0U, 0} : Marks{reaching, ~reaching};
      if (cut.ties == 0) return Marks{reaching, 0};
      const uint32_t tied = bits_where(scores, [&](float score) { return score == lowest; });
      return Marks{reaching & ~tied, tied};
    });
  }

  /// As list_reaching, for a whole array and its places alone. Neighbouring lanes can then load neighbouring octets.
  __device__ __forceinline__ int list_places(const float* scores, int length, float bar, int capacity, int* to) {
    int count = 0;
#pragma unroll 1
    for (int first = 32 * threadIdx.x; first - 32 * static_cast<int>(threadIdx.x) < length; first += 32 * kThreads) {
      const int of_warp = first - 32 * (threadIdx.x % cuda::kWarpSize);
      uint32_t kept = of_warp < length ? mark_for_warp(scores, of_warp, length, bar) & low_bits(length - first) : 0;
      const auto [before, total] = scan_(__popc(kept));
      int* slot = to + count + before;
      if ((count += total) > capacity) return kTooMany;
#pragma unroll 1
      for (; kept != 0; kept &= kept - 1) *slot++ = first + __ffs(kept) - 1;
    }
    return count;
  }

 private:
  struct Marks {
    uint32_t kept;
    uint32_t tied;
  };

  __device__ __forceinline__ static uint32_t low_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }

  template <int kCount, class Test>
  __device__ __forceinline__ static uint32_t bits_where(const float (&scores)[kCount], Test test) {
    uint32_t bytes[(kCount + 7) / 8] = {};  // Short chains of dependent instructions.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (test(scores[i])) bytes[i / 8] |= 1U << i;
    }
    uint32_t bits = 0;
#pragma unroll
    for (const uint32_t byte : bytes) bits |= byte;
    return bits;
  }

  /// Lane l gets the bits of 32 scores from first + 32l on.
  __device__ __forceinline__ static uint32_t mark_for_warp(const float* scores, int first, int length, float bar) {
    __builtin_assume(__isGlobal(scores));
    const int lane = threadIdx.x % cuda::kWarpSize;
    float loaded[32];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* octet = scores + min(first + (i * cuda::kWarpSize + lane) * kOctet, (length - 1) & -kOctet);
      load_four(loaded + i * kOctet, octet);
      load_four(loaded + i * kOctet + 4, octet + 4);
    }
    const uint32_t own = bits_where(loaded, [&](float score) { return score >= bar; });
    const auto from = [&](int i) { return __shfl_sync(cuda::kFullMask, own, 4 * lane + i); };
    const uint32_t selector = lane / 8 * 0x11 + 0x40;
    return __byte_perm(__byte_perm(from(0), from(1), selector), __byte_perm(from(2), from(3), selector), 0x5410);
  }

  template <class Listed, class Write, class Mark>
  __device__ __forceinline__ int list(const Listed& listed, uint32_t ties, int capacity, Write write, Mark mark) {
    using Share = typename Listed::Share;
    int count = 0;
#pragma unroll 1
    for (int round = 0; round < listed.positions; round += Share::kLength * kThreads) {
      const int first = round + Share::kLength * threadIdx.x;
      Share share{};
      Marks marks{};
      if (first < listed.positions) {
        share = listed.share_from(first);
        const uint32_t exists = low_bits(min(listed.positions - first, Share::kLength));
        marks = mark(share.scores);
        marks = {marks.kept & exists, marks.tied & exists};
      }
      const auto [before, total] = scan_(__popc(marks.kept) | __popc(marks.tied) << 16);
      int slot = count + (before & 0xFFFFU) + min(before >> 16, ties);
      if ((count += (total & 0xFFFFU) + min(total >> 16, ties)) > capacity) return kTooMany;
#pragma unroll 1
      for (uint32_t taken = before >> 16; taken < ties && marks.tied != 0; ++taken) {
        marks.kept |= marks.tied & -marks.tied;
        marks.tied &= marks.tied - 1;
      }
      ties -= min(total >> 16, ties);
      if (marks.kept == 0) continue;
      write(slot, marks.kept, share);
    }
    return count;
  }

  cuda::BlockScan scan_;
};

}  // namespace narrows::sm90
