// A bitonic sort of unsigned words by one block.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.h"
#include "cuda/warp.cuh"

namespace narrows::cuda {

inline constexpr int kSortedPerThread = 8;

/// The size of the block that sorts `count` words, 8192 at most.
inline int sorting_threads(int64_t count) {
  return larger(kWarpSize, static_cast<int>(std::bit_ceil(static_cast<uint64_t>(ceil_div(count, kSortedPerThread)))));
}

template <class Word>
struct alignas(16) SortedRun {
  Word words[kSortedPerThread];

  /// Orders each pair of words that lie `stride` apart.
  template <class Rising>
  __device__ __forceinline__ void order_within(int stride, Rising rising) {
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i) {
      if ((i & stride) != 0) continue;
      const Word low = smaller(words[i], words[i + stride]);
      const Word high = larger(words[i], words[i + stride]);
      words[i] = rising(i) ? low : high;
      words[i + stride] = rising(i) ? high : low;
    }
  }

  /// The same for the words of this thread and of the one whose number differs by the bit `distance`.
  __device__ __forceinline__ void order_across(unsigned distance, bool rising, SortedRun* shared) {
    SortedRun other;
    if (distance < kWarpSize) {
#pragma unroll
      for (int i = 0; i < kSortedPerThread; ++i) other.words[i] = __shfl_xor_sync(kFullMask, words[i], distance);
    } else {
      shared[threadIdx.x] = *this;
      __syncthreads();
      other = shared[threadIdx.x ^ distance];
      __syncthreads();
    }
    const bool keeps_low = ((threadIdx.x & distance) == 0) == rising;
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i) {
      words[i] = keeps_low ? smaller(words[i], other.words[i]) : larger(words[i], other.words[i]);
    }
  }
};

/// Fills `shared`, which has kSortedPerThread words a thread, with load(i) for i below `count`, at least 1, and with
/// all ones from there on, in rising order. Words that come in order cost one pass.
template <class Word, class Load>
__device__ __forceinline__ void load_sorted(Word* shared, int count, Load load) {
  // With no branch between them, all of a thread's loads fly together.
  const auto place = [](int i) -> int { return i * blockDim.x + threadIdx.x; };
  Word loaded[kSortedPerThread];
#pragma unroll
  for (int i = 0; i < kSortedPerThread; ++i) loaded[i] = load(smaller(place(i), count - 1));
#pragma unroll
  for (int i = 0; i < kSortedPerThread; ++i) shared[place(i)] = place(i) < count ? loaded[i] : ~Word{0};
  __syncthreads();
  bool in_order = true;
#pragma unroll
  for (int i = 0; i < kSortedPerThread; ++i) in_order &= shared[larger(place(i) - 1, 0)] <= shared[place(i)];
  if (__syncthreads_and(in_order)) return;

  auto* runs = reinterpret_cast<SortedRun<Word>*>(shared);
  SortedRun<Word> run = runs[threadIdx.x];
  run.order_within(1, [](int i) { return (i & 2) == 0; });
  run.order_within(2, [](int i) { return (i & 4) == 0; });
  run.order_within(1, [](int i) { return (i & 4) == 0; });
  for (unsigned threads = 1; threads <= blockDim.x; threads *= 2) {
    const bool rising = (threadIdx.x & threads) == 0;
    for (unsigned distance = threads / 2; distance > 0; distance /= 2) run.order_across(distance, rising, runs);
#pragma unroll
    for (int stride = kSortedPerThread / 2; stride > 0; stride /= 2)
      run.order_within(stride, [&](int) { return rising; });
  }
  runs[threadIdx.x] = run;
  __syncthreads();
}

}  // namespace narrows::cuda
