// How the Hopper kernels divide a call among blocks. Plain C++, so that it is tested without a GPU.
#pragma once

#include <array>
#include <cstdint>

#include "core/divisor.h"
#include "cuda/runtime.h"
#include "ops/sparse_mla/params.h"

namespace narrows::mla_sm90 {

/// A tile is 64 terms of one source. In shared memory it has a swizzled box for every 64 dimensions.
inline constexpr int kTileTerms = 64;
inline constexpr int kBoxDims = 64;
inline constexpr int kBoxRowBytes = 2 * kBoxDims;
inline constexpr int kBoxBytes = kTileTerms * kBoxRowBytes;
inline constexpr int kValueBoxes = kMlaValueDims / kBoxDims;

/// The heads that a block can serve at once. The last has the wide kernel, and the others have the narrow one.
inline constexpr int kWideHeads = 64;
inline constexpr std::array kGroupSizes{8, 16, 32, kWideHeads};

/// The tiles that can be under way in a block, from the scout to the summers.
inline constexpr int kNotes = 8;

/// Shared memory holds the notes and barriers, then the queries, and then the stages.
inline constexpr int kControlBytes = 11 * 1024;

/// A stage holds a tile, and ends with its softmax weights, [heads, terms].
struct SharedLayout {
  int first_stage = 0;
  int stage_bytes = 0;
  int stages = 0;

  [[nodiscard]] NARROWS_INLINE int end() const { return first_stage + stages * stage_bytes; }
};

/// A job is one group of a row's heads over every splits-th tile of that row. Block b takes every blocks-th job.
struct Division {
  int group_size = 0;
  Divisor groups;
  Divisor splits;
  int jobs = 0;
  int blocks = 0;
  SharedLayout shared;
  /// The notes that may be in use at once. Few keep prefetched records from crowding each other out of L2.
  int lookahead = 0;
  bool prefetch_records = false;
};

Division divide(const SparseMlaParams& params, const cuda::DeviceFacts& gpu, int group_size, int splits);

/// The division that a cost model expects to be the fastest. With batch_invariant, the heads alone decide.
Division choose_division(const SparseMlaParams& params, const cuda::DeviceFacts& gpu);

}  // namespace narrows::mla_sm90
