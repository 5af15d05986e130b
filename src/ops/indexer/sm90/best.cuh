// Exact selection by one block: the places of the best grades in an array, ties going to the earlier place.
//
// A histogram narrows down the range of grades in which the cut lies, three times at most. One more pass then lists
// the places in rising order. No step depends on the order in which threads run, and no buffer can overflow.
#pragma once

#include "cuda/scan.cuh"
#include "ops/indexer/sm90/grades.cuh"

namespace narrows::sm90 {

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
  static constexpr int kBinBits = 11;
  static constexpr int kBins = 1 << kBinBits;
  /// A warp reads a segment of bins at once, four a lane.
  static constexpr int kSegments = kBins / 4 / cuda::kWarpSize;
  static constexpr int kOctetsPerMask = 32 / kOctet;

  /// A bin or a group of bins, the grades before it, and the grades in it.
  struct Bin {
    uint32_t number;
    uint32_t before;
    uint32_t inside;
  };

 public:
  static constexpr int kMostThreads = 1024;

  struct Shared {
    /// One histogram is emptied while the other is searched. The bin past the last takes the grades out of range.
    uint4 histograms[2][kBins / 4 + 1];
    uint32_t segments[kSegments];
    uint32_t kept_masks[kMostThreads];
    uint32_t tied_masks[kMostThreads];
    cuda::BlockScan::Storage scan;
    Bin found;
  };

  /// `cache` is shared memory that spares later passes the global loads of the first `cached` octets.
  __device__ __forceinline__ Selector(Shared& shared, uint4* cache, int cached)
      : shared_(shared), cache_(cache), cached_(cached), scan_(shared.scan) {
    for (int i = threadIdx.x; i < kBins / 4; i += blockDim.x) shared.histograms[0][i] = {};
    __syncthreads();
  }

  /// Lists the best `wanted` places, or all if there are fewer, and returns how many it listed. It may go on to list
  /// the next best, up to `most` in all. Later calls assume that they have `wanted` grades as good as these.
  __device__ __forceinline__ int keep_best(const Searched& searched, int wanted, int most, int* kept) {
    const int count = searched.places();
    if (count <= most) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) kept[i] = searched.octet(i / kOctet) * kOctet + i % kOctet;
      return count;
    }
    fill_cache(searched);
    const Cut cut = find_cut(searched, wanted, most);
    floor_ = cut.lowest;
    return list_kept(searched, cut, kept);
  }

 private:
  /// Keeps the grades from `lowest` up. If `ties` is not zero, only so many of those that equal it.
  struct Cut {
    Grade lowest;
    uint32_t ties;
  };

  /// A thread caches the entries that it reads itself, so no barrier follows.
  __device__ __forceinline__ void fill_cache(const Searched& searched) {
    constexpr int kInFlight = 3;
    const int end = smaller(searched.octets, cached_);
    for (int first = threadIdx.x; first < end; first += kInFlight * blockDim.x) {
      Octet octets[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        octets[i] = searched.array.load(searched.octet(smaller<int>(first + i * blockDim.x, end - 1)));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int entry = first + i * blockDim.x;
        if (entry >= end) break;
        const auto [grades] = searched.array.graded(octets[i], entry == searched.octets - 1);
        cache_[entry] = {grades[0], grades[1], grades[2], grades[3]};
        cache_[cached_ + entry] = {grades[4], grades[5], grades[6], grades[7]};
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Octet read(const Searched& searched, int entry) const {
    if (entry >= cached_)
      return searched.array.graded(searched.array.load(searched.octet(entry)), entry == searched.octets - 1);
    const uint4 halves[] = {cache_[entry], cache_[cached_ + entry]};
    return bits_as<Octet>(halves);
  }

  /// Bins are 2^shift grades wide, and run down from `highest`.
  __device__ __forceinline__ Cut find_cut(const Searched& searched, uint32_t wanted, uint32_t most) {
    Grade highest = kTopGrade;
    for (int shift = larger(32 - __clz(~floor_) - kBinBits, 0);; shift = larger(shift - kBinBits, 0)) {
      count_grades(searched, highest, shift);
      const Bin bin = find_bin(wanted);
      wanted -= bin.before;
      most -= bin.before;
      highest -= bin.number << shift;
      if (bin.inside <= most) return {highest - ((1U << shift) - 1), 0};
      if (shift == 0) return {highest, wanted};
    }
  }

  /// A grade above `highest` wraps round to a bin behind those of all others.
  __device__ __forceinline__ void count_grades(const Searched& searched, Grade highest, int shift) {
    uint32_t* bins = &shared_.histograms[turn_]->x;
    for (int entry = threadIdx.x; entry < searched.octets; entry += blockDim.x) {
      const Octet octet = read(searched, entry);
#pragma unroll
      for (const Grade grade : octet.grades) atomicAdd(bins + min((highest - grade) >> shift, uint32_t{kBins}), 1);
    }
    __syncthreads();
  }

  /// Each lane of a warp has a count, which follows the lower lanes' and `before` others.
  __device__ __forceinline__ static Bin find_lane(uint32_t count, uint32_t before, uint32_t wanted) {
    const uint32_t sum = before + cuda::sum_up_to_lane(count);
    const uint32_t lane = __popc(__ballot_sync(cuda::kAllLanes, sum < wanted)) % cuda::kWarpSize;
    return {lane, __shfl_sync(cuda::kAllLanes, sum - count, lane), __shfl_sync(cuda::kAllLanes, count, lane)};
  }

  /// The bin that holds grade number `wanted`, counting from 1. If a bad plan left too few grades, it is one of the
  /// first.
  __device__ __forceinline__ Bin find_bin(uint32_t wanted) {
    const uint4* bins = shared_.histograms[turn_];
    turn_ ^= 1;
    for (int i = threadIdx.x; i < kBins / 4; i += blockDim.x) {
      const uint4 own = bins[i];
      shared_.histograms[turn_][i] = {};
      const uint32_t total = __reduce_add_sync(cuda::kAllLanes, own.x + own.y + own.z + own.w);
      if (i % cuda::kWarpSize == 0) shared_.segments[i / cuda::kWarpSize] = total;
    }
    __syncthreads();
    if (threadIdx.x < cuda::kWarpSize) {
      const Bin segment = find_lane(threadIdx.x < kSegments ? shared_.segments[threadIdx.x] : 0, 0, wanted);
      const int first = segment.number * cuda::kWarpSize;
      const uint4 own = bins[first + threadIdx.x];
      const Bin four = find_lane(own.x + own.y + own.z + own.w, segment.before, wanted);
      Bin bin{(first + threadIdx.x) * 4, four.before, own.x};
#pragma unroll
      for (const uint32_t next : {own.y, own.z, own.w}) {
        if (bin.before + bin.inside < wanted) bin = {bin.number + 1, bin.before + bin.inside, next};
      }
      if (threadIdx.x == four.number) shared_.found = bin;
    }
    __syncthreads();
    return shared_.found;
  }

  /// Leaves a bit for each grade of the octets from `first` on, 32 consecutive ones for each thread.
  __device__ __forceinline__ void mark_kept(const Searched& searched, const Cut& cut, int first) {
    const int octets = smaller<int>(searched.octets - first, kOctetsPerMask * blockDim.x);
    for (int i = threadIdx.x; i < octets; i += blockDim.x) {
      const Octet octet = read(searched, first + i);
      uint32_t kept = 0;
      uint32_t tied = 0;
#pragma unroll
      for (int bit = 0; bit < kOctet; ++bit) kept |= octet.grades[bit] >= cut.lowest ? 1U << bit : 0;
      if (cut.ties > 0) {
#pragma unroll
        for (int bit = 0; bit < kOctet; ++bit) tied |= octet.grades[bit] == cut.lowest ? 1U << bit : 0;
      }
      reinterpret_cast<uint8_t*>(shared_.kept_masks)[i] = kept;
      reinterpret_cast<uint8_t*>(shared_.tied_masks)[i] = tied;
    }
    __syncthreads();
  }

  __device__ __forceinline__ int list_kept(const Searched& searched, const Cut& cut, int* kept) {
    uint32_t all_above = 0;
    uint32_t all_tied = 0;
    for (int first = 0; first < searched.octets; first += kOctetsPerMask * blockDim.x) {
      mark_kept(searched, cut, first);
      const int own_octets = clamped<int>(searched.octets - first - threadIdx.x * kOctetsPerMask, 0, kOctetsPerMask);
      const uint32_t marked = (uint64_t{1} << (own_octets * kOctet)) - 1;
      const uint32_t tied = shared_.tied_masks[threadIdx.x] & marked;
      uint32_t left = shared_.kept_masks[threadIdx.x] & marked;
      const auto [before, total] = scan_(__popc(left & ~tied) | __popc(tied) << 16);
      uint32_t tied_before = all_tied + (before >> 16);
      int slot = all_above + (before & 0xFFFFU) + smaller(tied_before, cut.ties);
      if (tied_before >= cut.ties) left &= ~tied;
      for (; left != 0; left &= left - 1) {
        const uint32_t bit = __ffs(left) - 1;
        if ((tied >> bit & 1) != 0 && tied_before++ >= cut.ties) continue;
        kept[slot++] = searched.octet(first + threadIdx.x * kOctetsPerMask + bit / kOctet) * kOctet + bit % kOctet;
      }
      all_above += total & 0xFFFFU;
      all_tied += total >> 16;
    }
    return all_above + smaller(all_tied, cut.ties);
  }

  Shared& shared_;
  uint4* const cache_;
  const int cached_;
  cuda::BlockScan scan_;
  int turn_ = 0;
  Grade floor_ = 0;
};

}  // namespace narrows::sm90
