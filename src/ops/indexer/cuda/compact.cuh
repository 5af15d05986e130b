// Order-preserving compaction in one CTA, by prefix sums. It uses no atomics, so the result does not depend on how
// threads are scheduled.
#pragma once

#include "cuda/warp.cuh"
#include "ops/indexer/cuda/radix_select.cuh"

namespace narrows::indexer {

inline constexpr int kOverflow = -1;

/// Bit i says whether score i passes the test.
template <class Score, int kCount, class Test>
__device__ __forceinline__ uint32_t bits_where(const Score (&scores)[kCount], Test test) {
  uint32_t bytes[(kCount + 7) / 8] = {};  // Separate bytes keep the dependency chains short.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (test(scores[i])) bytes[i / 8] |= 1U << i;
  }
  uint32_t bits = 0;
#pragma unroll
  for (const uint32_t byte : bytes) bits |= byte;
  return bits;
}

/// Calls visit(i) for each set bit of a mask that is not zero, from the lowest up.
template <class Visit>
__device__ __forceinline__ void for_each_bit(uint32_t mask, Visit visit) {
#pragma unroll 1
  do {
    visit(__ffs(mask) - 1);
  } while ((mask &= mask - 1) != 0);
}

/// All threads of the CTA make the same calls. Each method returns how many scores it kept, or kOverflow if they would
/// exceed `capacity`. In each iteration a thread holds a fragment of consecutive scores, and a bit mask of those to
/// keep.
template <int kThreads>
class BlockCompact {
 public:
  __device__ __forceinline__ explicit BlockCompact(cuda::BlockScan::Storage& shared) : scan_(shared) {}

  /// Keeps the scores of at least `threshold`. For each fragment with any, it calls write(out_index, kept, fragment),
  /// where `kept` is the bit mask and `out_index` is where the first of them goes.
  template <class Write>
  __device__ __forceinline__ int compact_from_threshold(const GlobalScores& buffer, float threshold, int capacity,
                                                        Write write) {
    return compact(buffer, 0, capacity, write, [&](const auto& scores) {
      return Marks{bits_where(scores, [&](float score) { return score >= threshold; }), 0};
    });
  }

  /// The same for the scores that a pivot keeps.
  template <class Buffer, class Write>
  __device__ __forceinline__ int compact_from_pivot(const Buffer& buffer, const Pivot& pivot, int capacity,
                                                    Write write) {
    // Floats compare as their ordered scores do, except for NaN, whose ordered score is 0.
    const float lowest = score_of_fast_ordered(max(pivot.lowest, fast_ordered_score(-INFINITY)));
    return compact(buffer, pivot.ties, capacity, write, [&](const auto& scores) {
      const uint32_t at_least = bits_where(scores, [&](float score) { return score >= lowest; });
      if (pivot.lowest == 0) return pivot.ties == 0 ? Marks{~0U, 0} : Marks{at_least, ~at_least};
      if (pivot.ties == 0) return Marks{at_least, 0};
      const uint32_t tied = bits_where(scores, [&](float score) { return score == lowest; });
      return Marks{at_least & ~tied, tied};
    });
  }

  /// As compact_from_threshold, but over a whole array, and it writes only the indices. That lets the loads be
  /// coalesced.
  __device__ __forceinline__ int compact_indices(const float* scores, int length, float threshold, int capacity,
                                                 int* to) {
    int count = 0;
#pragma unroll 1
    for (int first = 32 * threadIdx.x; first - 32 * static_cast<int>(threadIdx.x) < length; first += 32 * kThreads) {
      const int warp_first = first - 32 * (threadIdx.x % cuda::kWarpSize);
      uint32_t kept =
          warp_first < length ? mark_for_warp(scores, warp_first, length, threshold) & low_bits(length - first) : 0;
      const auto [before, total] = scan_(__popc(kept));
      int* out = to + count + before;
      if ((count += total) > capacity) return kOverflow;
#pragma unroll 1
      for (; kept != 0; kept &= kept - 1) *out++ = first + __ffs(kept) - 1;
    }
    return count;
  }

  struct Marks {
    uint32_t kept;
    uint32_t tied;
  };

  /// The general form. mark(scores) gives a fragment's Marks, and the first `ties` tied scores are kept too.
  template <class Buffer, class Write, class Mark>
  __device__ __forceinline__ int compact(const Buffer& buffer, uint32_t ties, int capacity, Write write, Mark mark) {
    using ThreadFragment = typename Buffer::ThreadFragment;
    int count = 0;
#pragma unroll 1
    for (int base = 0; base < buffer.size; base += ThreadFragment::kLength * kThreads) {
      const int first = base + ThreadFragment::kLength * threadIdx.x;
      ThreadFragment fragment{};
      Marks marks{};
      if (first < buffer.size) {
        fragment = buffer.load_fragment(first);
        const uint32_t exists = low_bits(min(buffer.size - first, ThreadFragment::kLength));
        marks = mark(fragment.scores);
        marks = {marks.kept & exists, marks.tied & exists};
      }
      // One scan counts both kinds: kept scores in the low 16 bits, and ties in the high 16.
      const auto [before, total] = scan_(__popc(marks.kept) | __popc(marks.tied) << 16);
      int out_index = count + (before & 0xFFFFU) + min(before >> 16, ties);
      if ((count += (total & 0xFFFFU) + min(total >> 16, ties)) > capacity) return kOverflow;
#pragma unroll 1
      for (uint32_t taken = before >> 16; taken < ties && marks.tied != 0; ++taken) {
        marks.kept |= marks.tied & -marks.tied;
        marks.tied &= marks.tied - 1;
      }
      ties -= min(total >> 16, ties);
      if (marks.kept == 0) continue;
      write(out_index, marks.kept, fragment);
    }
    return count;
  }

 private:
  __device__ __forceinline__ static uint32_t low_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }

  /// Lane l gets the mask of the 32 scores from first + 32l on. The warp loads them coalesced, and transposes the bits.
  __device__ __forceinline__ static uint32_t mark_for_warp(const float* scores, int first, int length,
                                                           float threshold) {
    __builtin_assume(__isGlobal(scores));
    const int lane = threadIdx.x % cuda::kWarpSize;
    float loaded[32];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* group = scores + min(first + (i * cuda::kWarpSize + lane) * kGroupKeys, (length - 1) & -kGroupKeys);
      load_four(loaded + i * kGroupKeys, group);
      load_four(loaded + i * kGroupKeys + 4, group + 4);
    }
    const uint32_t own = bits_where(loaded, [&](float score) { return score >= threshold; });
    const auto from = [&](int i) { return __shfl_sync(cuda::kFullMask, own, 4 * lane + i); };
    const uint32_t selector = lane / 8 * 0x11 + 0x40;
    return __byte_perm(__byte_perm(from(0), from(1), selector), __byte_perm(from(2), from(3), selector), 0x5410);
  }

  cuda::BlockScan scan_;
};

}  // namespace narrows::indexer
