// What the warps of a block share: the kernel's arguments, a ring of notes on tiles, and the barriers of that ring.
#pragma once

#include <cmath>
#include <cstddef>

#include "cuda/shared_memory.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/mbarrier.cuh"
#include "cuda/warp.cuh"
#include "ops/sparse_mla/sm90/launch.h"

namespace narrows::mla_sm90 {

using cuda::kFullMask;
using cuda::kWarpgroupSize;
using cuda::kWarpSize;

/// What a kernel is compiled for: the `Variant` of its templates.
template <DType kElement, int kGroupSize, bool kInPairs = false>
struct Compiled {
  static constexpr DType kType = kElement;
  static constexpr int kHeads = kGroupSize;
  static constexpr bool kPaired = kInPairs;
  /// Whether a stage is refilled and scored in two parts. Pairs decode whole records.
  static constexpr bool kInParts = kHeads == kWideHeads && !kPaired;
};

struct Arguments {
  CUtensorMap queries;  // [lines, dims], in boxes of a group's heads.
  SparseMlaParams params;
  Division division;
  Partials partials;
};

/// An FP4 tile holds its entries × 2^-kFp4Shortfall, which saves a multiplication. The softmax makes up for it exactly.
inline constexpr int kFp4Shortfall = 8;

/// The encoding of a tile's source, and the tile's place in its job, as one word.
struct TileKind {
  static constexpr uint32_t kEncoding = 7;
  static constexpr uint32_t kUnaligned = 8;  // Its records do not all start at multiples of 16 bytes.
  static constexpr uint32_t kFirst = 16;
  static constexpr uint32_t kLast = 32;
  static constexpr uint32_t kPaddingRow = 64;
  static constexpr uint32_t kStop = 128;  // No tile: the block has no more jobs.

  uint32_t bits;

  __device__ __forceinline__ bool has(uint32_t flag) const { return (bits & flag) != 0; }
  __device__ __forceinline__ CacheEncoding encoding() const { return static_cast<CacheEncoding>(bits & kEncoding); }
  __device__ __forceinline__ bool is_aligned(CacheEncoding wanted) const {
    return (bits & (kEncoding | kUnaligned)) == static_cast<uint32_t>(wanted);
  }
};

struct alignas(16) Job {
  int line;   // row × heads + first_head
  int heads;  // Those of the group that exist.
  int first_head;
  int split;  // -1 if it has the whole row.

  __device__ __forceinline__ bool has_whole_row() const { return split < 0; }
};

struct alignas(16) TileHeader {
  TileKind kind;
  uint32_t stage;  // Its shared address.
  uint64_t valid;  // A bit for each term.
};

struct Note {
  // From the scout.
  TileHeader header;
  Job job;
  union {
    const uint8_t* records[kTileTerms];  // Null for a skipped term.
    float4 exchange[kWideHeads / 2];     // Once the tile is filled: what the narrow scorer's warps tell each other.
  };
  int scale_offsets[kTileTerms];  // From a record to its scales.
  // From the scorers, for each head.
  float rescale[kWideHeads];    // The factor on the sums of the earlier tiles.
  float normalize[kWideHeads];  // In a job's last tile, the factor from the sums to the results.
};

/// A tile passes these barriers in order. Before the last, the scorers hand it to the summers by a named barrier.
/// The wide kernel refills the early boxes of a stage, and scores them, before the others.
enum class Phase { kNoted, kEarlyFilled, kFilled, kScored, kEarlyDone, kDone };
inline constexpr int kPhases = 6;

/// Each wide summer starts with two of these.
__device__ __forceinline__ constexpr bool is_early(int box) { return box < kValueBoxes && box % 4 < 2; }

struct Control {
  Note notes[kNotes];
  uint64_t barriers[kPhases][kNotes];
  uint64_t queries_loaded;
};
static_assert(sizeof(Control) <= kControlBytes);

extern __shared__ __align__(1024) uint8_t shared_memory[];

__device__ __forceinline__ Control& control() { return *reinterpret_cast<Control*>(shared_memory); }
__device__ __forceinline__ uint32_t queries_address() { return cuda::shared_address(shared_memory) + kControlBytes; }
__device__ __forceinline__ cuda::Mbarrier queries_loaded() { return {cuda::shared_address(&control().queries_loaded)}; }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int warp_in_group() { return static_cast<int>(threadIdx.x % kWarpgroupSize / kWarpSize); }

/// The two blocks of a pair have the same tiles, for different heads. Each decodes half of the terms for both.
__device__ __forceinline__ int half_in_pair() { return static_cast<int>(blockIdx.x % 2); }
__device__ __forceinline__ uint32_t in_partner(uint32_t address) {
  return cuda::map_shared_rank(address, half_in_pair() ^ 1);
}

/// The number-th tile of a block, counted over all its jobs.
struct Tile {
  uint32_t number = 0;

  __device__ __forceinline__ Note& note() const { return control().notes[number % kNotes]; }

  __device__ __forceinline__ cuda::Mbarrier barrier(Phase phase) const {
    return {cuda::shared_address(&control().barriers[static_cast<int>(phase)][number % kNotes])};
  }

  /// The tiles before the first count as past every phase.
  __device__ __forceinline__ void wait(Phase phase) const { barrier(phase).wait(number / kNotes % 2); }
  __device__ __forceinline__ Tile earlier(int tiles) const { return {number - tiles}; }

  /// The scorers keep the named barriers below this one to themselves.
  __device__ __forceinline__ uint32_t handover() const { return 4 + number % kNotes; }

  /// One arrival for a whole warp.
  __device__ __forceinline__ void report(Phase phase) const {
    __syncwarp();
    if (lane_index() == 0) barrier(phase).arrive();
  }

  __device__ __forceinline__ void report_to_pair(Phase phase) const {
    __syncwarp();
    if (lane_index() < 2) cuda::Mbarrier{cuda::map_shared_rank(barrier(phase).address, lane_index())}.arrive_remote();
  }

  /// Waits for the note, and tells the compiler that the kind and the stage are the same in all lanes.
  __device__ __forceinline__ TileHeader read_header() const {
    wait(Phase::kNoted);
    const TileHeader header = note().header;
    return {{__shfl_sync(kFullMask, header.kind.bits, 0)}, __shfl_sync(kFullMask, header.stage, 0), header.valid};
  }
};

/// The address of 16-byte piece `piece` in row `row` of a box.
__device__ __forceinline__ uint32_t swizzled(uint32_t box, int row, int piece) {
  return box + row * kBoxRowBytes + (piece ^ row % 8) * 16;
}

template <int kHeads>
__device__ __forceinline__ uint32_t weights_address(const Arguments& arguments, uint32_t stage) {
  return stage + arguments.division.shared.stage_bytes - kHeads * kBoxRowBytes;
}

/// The place of a job's first head among the partial results.
__device__ __forceinline__ int64_t partial_line(const Arguments& arguments, const Job& job) {
  return int64_t{job.split} * arguments.partials.lines + job.line;
}

}  // namespace narrows::mla_sm90
