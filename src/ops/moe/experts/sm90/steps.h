// The kernels around the two products. Each slot that has an expert gets a row, the same in every intermediate matrix.
#pragma once

#include <cstdint>

#include "kernels/gemm/sm90/experts/plan.h"
#include "ops/moe/experts/params.h"

namespace narrows::sm90 {

/// Rows of floats of the type of x. A row's `size` elements stand in the columns from `first_column` on.
struct FloatRows {
  const void* data = nullptr;
  int64_t stride = 0;
  int first_column = 0;
  int size = 0;
  /// Whether every eight columns are all absent, or all present at a multiple of 16 bytes.
  bool aligned = false;
};

/// The activations of a product, as GemmParams has them.
struct CodeRows {
  uint8_t* codes = nullptr;
  int columns = 0;  // With the padding to a multiple of 128, which gets zeros.
  CodeType type = CodeType::kInt8;
  float* scales = nullptr;
  int64_t block_stride = 0;  // 0 with one scale for each row.
};

struct Dispatch {
  Grouping grouping;
  TokenGroup* groups = nullptr;
  int32_t* row_of_slot = nullptr;  // Or -1.
  int32_t* token_of_row = nullptr;
};

/// Sorts the slots by expert, which fills the arrays of `dispatch`, and meanwhile quantizes the tokens.
void dispatch_tokens(const DeviceCall& call, const MoeParams& params, const Dispatch& dispatch, const FloatRows& x,
                     const CodeRows& to);

/// Quantizes the SwiGLU of each row, whose up projection follows its gate, or the row itself if `is_activated`.
///
/// This and combine_slots are queued right after a product by experts, and so read the routing without waiting.
void activate_slots(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_slot, const FloatRows& gates,
                    bool is_activated, const CodeRows& to);

/// Writes the weighted sums.
void combine_slots(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_slot,
                   const FloatRows& results);

}  // namespace narrows::sm90
