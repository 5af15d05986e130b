// Exact selection by one block: the places of the best grades in an array, ties going to the earlier place.
//
// A histogram narrows down the range of grades in which the cut lies, three times at most. One more pass then lists
// the places in rising order. No step depends on the order in which threads run, and no buffer can overflow.
#pragma once

#include "cuda/scan.cuh"
#include "ops/indexer/sm90/plan.h"

namespace narrows::sm90 {

/// Scores or grades in global memory, with room to the end of their last octet.
struct GradeArray {
  const uint32_t* words;
  int length;
  bool holds_scores;

  [[nodiscard]] __device__ __forceinline__ int last_octet() const { return (length - 1) >> 3; }

  [[nodiscard]] __device__ __forceinline__ Grade at(int place) const {
    return holds_scores ? grade_of(bits_float(words[place])) : words[place];
  }

  /// Places past the end get the lowest grade. Coming last, they lose every tie.
  __device__ __forceinline__ void load(int octet, Grade (&grades)[kOctet]) const {
    const auto* from = reinterpret_cast<const uint4*>(words) + 2 * octet;
    const uint4 halves[] = {from[0], from[1]};
    memcpy(grades, halves, sizeof(grades));
    if (holds_scores) {
#pragma unroll
      for (Grade& grade : grades) grade = grade_of(bits_float(grade));
    }
    if (octet == last_octet()) {
#pragma unroll
      for (int i = 1; i < kOctet; ++i) grades[i] = i < length - octet * kOctet ? grades[i] : 0;
    }
  }
};

/// Some octets of an array, in rising order and ending with its last.
struct Searched {
  GradeArray array;
  const int* list;  // Null means all of them.
  int octets;

  [[nodiscard]] __device__ __forceinline__ int octet(int entry) const { return list == nullptr ? entry : list[entry]; }
  [[nodiscard]] __device__ __forceinline__ int places() const {
    return array.length - (array.last_octet() + 1 - octets) * kOctet;
  }
};

class Selector {
 public:
  static constexpr int kBinsPerThread = 4;

  struct Shared {
    cuda::BlockScan::Storage scan;
    uint3 found;  // A bin, the grades before it, and the grades in it.
  };

  /// The block's size is a power of two. `bins` has an entry for each thread.
  __device__ __forceinline__ Selector(Shared& shared, uint4* bins) : shared_(shared), bins_(bins), scan_(shared.scan) {
    bins[threadIdx.x] = {};
    __syncthreads();
  }

  /// Lists the best `wanted` places, or all if there are fewer, and returns how many it listed. It may go on to list
  /// the next best, up to `most` in all. Later calls assume that they have `wanted` grades as good as these.
  __device__ __forceinline__ int keep_best(const Searched& searched, int wanted, int most, int* kept) {
    int count = searched.places();
    if (count <= most) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) kept[i] = searched.octet(i / kOctet) * kOctet + i % kOctet;
    } else {
      const Cut cut = find_cut(searched, wanted, most);
      floor_ = cut.high - cut.span;
      count = list_kept(searched, cut, kept);
    }
    return count;
  }

 private:
  /// Keeps every grade above `high`, and the first `taken` of those that lie at most `span` below it.
  struct Cut {
    Grade high;
    uint32_t span;
    uint32_t taken;
  };

  __device__ __forceinline__ Cut find_cut(const Searched& searched, uint32_t wanted, uint32_t most) {
    const int spare_bits = __clz(blockDim.x * kBinsPerThread - 1);
    Cut cut{kTopGrade, kTopGrade - floor_, 0};
    while (true) {
      const int shift = larger(spare_bits - __clz(cut.span), 0);
      count_grades(searched, cut, shift);
      const auto [bin, before, inside] = find_bin(wanted);
      wanted -= before;
      most -= before;
      cut = {cut.high - (bin << shift), smaller(cut.span - (bin << shift), (1U << shift) - 1),
             inside <= most ? inside : wanted};
      if (inside <= most || shift == 0) return cut;
    }
  }

  /// The best grades go to the first bin.
  __device__ __forceinline__ void count_grades(const Searched& searched, const Cut& cut, int shift) {
    for (int entry = threadIdx.x; entry < searched.octets; entry += blockDim.x) {
      Grade grades[kOctet];
      searched.array.load(searched.octet(entry), grades);
#pragma unroll
      for (const Grade grade : grades) {
        const uint32_t depth = cut.high - grade;
        if (depth <= cut.span) atomicAdd(&bins_->x + (depth >> shift), 1);
      }
    }
    __syncthreads();
  }

  /// The bin that holds grade number `wanted`, counting from 1. It also empties the bins.
  __device__ __forceinline__ uint3 find_bin(uint32_t wanted) {
    const uint4 own = bins_[threadIdx.x];
    bins_[threadIdx.x] = {};
    const uint32_t counts[] = {own.x, own.y, own.z, own.w};
    auto [before, total] = scan_(own.x + own.y + own.z + own.w);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (wanted - 1 - before < counts[i]) shared_.found = {threadIdx.x * kBinsPerThread + i, before, counts[i]};
      before += counts[i];
    }
    __syncthreads();
    // Grades can be missing only if a bad plan left a row unscored.
    return total < wanted ? uint3{} : shared_.found;
  }

  __device__ __forceinline__ int list_kept(const Searched& searched, const Cut& cut, int* kept) {
    uint32_t all_above = 0;
    uint32_t all_inside = 0;
    for (int round = 0; round < searched.octets; round += blockDim.x) {
      const int entry = round + threadIdx.x;
      int octet = 0;
      uint32_t above = 0;  // A bit for each grade.
      uint32_t inside = 0;
      if (entry < searched.octets) {
        Grade grades[kOctet];
        octet = searched.octet(entry);
        searched.array.load(octet, grades);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          if (grades[i] > cut.high) above |= 1U << i;
          if (cut.high - grades[i] <= cut.span) inside |= 1U << i;
        }
      }
      const auto [before, total] = scan_(__popc(above) | __popc(inside) << 16);
      uint32_t inside_before = all_inside + (before >> 16);
      int slot = all_above + (before & 0xFFFFU) + smaller(inside_before, cut.taken);
      for (uint32_t left = above | inside; left != 0; left &= left - 1) {
        const int i = __ffs(left) - 1;
        if ((above >> i & 1) != 0 || inside_before++ < cut.taken) kept[slot++] = octet * kOctet + i;
      }
      all_above += total & 0xFFFFU;
      all_inside += total >> 16;
    }
    return all_above + smaller(all_inside, cut.taken);
  }

  Shared& shared_;
  uint4* const bins_;
  cuda::BlockScan scan_;
  Grade floor_ = 0;
};

}  // namespace narrows::sm90
