// Sparse MLA's CPU microkernels, compiled once for each instruction set.
//
// Each SIMD lane holds one head, in head blocks of 16. Both QK and PV then multiply a vector of heads by one broadcast
// element of a KV token, the softmax needs no horizontal reduction, and a head's bits do not depend on its neighbours.
#pragma once

#include "cpu/dispatch.h"
#include "ops/sparse_mla/params.h"

namespace narrows {

inline constexpr int kMlaBlockHeads = 16;
/// The head blocks that reuse one dequantized KV tile. More would overflow an L2 cache of 512 KB.
inline constexpr int kTaskHeadBlocks = 4;
/// The accumulator vectors that a GEMM keeps in registers.
inline constexpr int kAccumVectors = 12;
inline constexpr int kMlaTileTokens = 4 * kAccumVectors;

using HeadVector = float[kMlaBlockHeads];

/// The online softmax of a head block over part of a KV list. `row_sum` and `acc` are relative to exp(row_max), and
/// `row_max` is never -inf.
struct alignas(64) HeadBlockSoftmax {
  HeadVector row_max;
  HeadVector row_sum;
  HeadVector acc[round_up(kMlaValueDims, kAccumVectors)];
};

/// One thread's memory.
struct alignas(64) MlaWorkspace {
  /// An odd number of cache lines, so that a column of the tile does not map to a few cache sets.
  static constexpr int kTokenStride = kMlaMaxDims + 16;

  float kv[kMlaTileTokens][kTokenStride];
  HeadVector probs[kMlaTileTokens];
  HeadVector queries[kTaskHeadBlocks][kMlaMaxDims];
  HeadBlockSoftmax combined[kTaskHeadBlocks];
  HeadBlockSoftmax split[kTaskHeadBlocks];
};

/// The heads of one query row that a thread processes together: up to kTaskHeadBlocks head blocks.
struct MlaTask {
  int64_t row;
  MlaRowView view;
  int first_head;
  int heads;

  [[nodiscard]] NARROWS_INLINE int head_blocks() const { return static_cast<int>(ceil_div(heads, kMlaBlockHeads)); }
};

/// Each HeadBlockSoftmax pointer is to an array, with one element for each of the task's head blocks.
struct MlaMicrokernels {
  void (*load_queries)(const SparseMlaParams& params, const MlaTask& task, MlaWorkspace& workspace);
  /// Attends to [first, end) of the two KV lists, concatenated with that of `kv` first. Call load_queries before.
  void (*attend)(const SparseMlaParams& params, const MlaTask& task, int64_t first, int64_t end,
                 MlaWorkspace& workspace, HeadBlockSoftmax* softmax);
  void (*combine)(const MlaTask& task, const HeadBlockSoftmax* from, HeadBlockSoftmax* into);
  /// Adds the sinks, and writes `out` and `lse`.
  void (*finalize)(const SparseMlaParams& params, const MlaTask& task, const HeadBlockSoftmax* softmax);
};

template <cpu::Isa kIsa>
MlaMicrokernels mla_microkernels();

}  // namespace narrows
