// What the GPU and the CPU exchange through pinned memory when they share a call's experts.
#pragma once

#include <cstdint>

#include "ops/moe/experts/params.h"

namespace narrows::moe {

/// Contiguous arrays with the shapes of fused_moe's arguments. Only the CPU's experts have their biases.
struct Exchange {
  float* x;
  /// -1 for the pairs that are not the CPU's.
  int32_t* ids;
  float* weights;
  float* gate_up_bias;
  float* down_bias;
  float* out;
};

struct SplitPairs {
  /// The call's inputs.
  MoeParams moe;
  const void* x;
  int64_t x_stride;
  /// Of the experts that have a pair, the CPU takes this share, to the nearest: those with the lowest numbers.
  float cpu_share;
  Exchange cpu;
  /// [tokens, top_k], with -1 for the CPU's pairs.
  int32_t* gpu_ids;
};

void split_pairs(void* stream, const SplitPairs& split);

/// Writes the CPU's result to moe.out, or adds it to the GPU's, which is there.
void merge_results(void* stream, const MoeParams& moe, const float* cpu_out, bool adds);

}  // namespace narrows::moe
