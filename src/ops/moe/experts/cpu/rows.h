// The loops between the CPU's GEMMs, which are compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "ops/moe/experts/params.h"

namespace narrows {

/// Replaces the gates of a pair's row by their gated activations.
template <cpu::Isa kIsa>
void activate_row(const MoeParams& params, int64_t pair_index, float* gate_up);

/// Writes a token's output. `rows` gives each pair's row of `results`, or -1.
template <cpu::Isa kIsa>
void combine_token(const MoeParams& params, int64_t token, const int32_t* rows, const float* results);

}  // namespace narrows
