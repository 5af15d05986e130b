// The kernels around the two grouped GEMMs. Each pair with a valid expert gets a row, the same in every intermediate.
#pragma once

#include <cstdint>

#include "kernels/gemm/cuda/expert_tiles.h"
#include "narrows/detail/weight_prefetch.h"
#include "ops/moe/experts/params.h"
#include "runtime/device_call.h"

namespace narrows::moe {

using gemm::ExpertTile;
using gemm::ExpertTiling;

/// Rows of floats of the type of x. A row's `size` elements stand in the columns from `first_column` on.
struct FloatRows {
  const void* data = nullptr;
  int64_t stride = 0;
  int first_column = 0;
  int size = 0;
  /// Whether every eight columns are all absent, or all present at a multiple of 16 bytes.
  bool aligned = false;
};

/// The activations of a GEMM, as GemmParams has them.
struct CodeRows {
  uint8_t* codes = nullptr;
  int columns = 0;  // With the padding to a multiple of 128, which gets zeros.
  CodeType type = CodeType::kInt8;
  float* scales = nullptr;
  int64_t block_stride = 0;  // 0 with one scale for each row.
  /// Then `codes` holds floats of operand_dtype, and there are no scales.
  bool are_floats = false;
};

/// The weights of the experts of the first `pairs` pairs. Each pair gets first_expert.ctas CTAs.
struct ExpertPrefetch {
  detail::WeightPrefetch first_expert;
  int pairs = 0;
  int64_t expert_bytes = 0;

  [[nodiscard]] int ctas() const { return pairs * first_expert.ctas; }
};

/// The gate and up projection, and the down projection.
inline constexpr int kGemms = 2;

struct Dispatch {
  ExpertTiling tiling;
  ExpertTile* tiles = nullptr;
  int32_t* claimed = nullptr;      // For each GEMM, its GroupedWork::claimed.
  int32_t* row_of_pair = nullptr;  // Or -1.
  int32_t* token_of_row = nullptr;
};

/// Sorts the pairs by expert, which fills the arrays of `dispatch`, and meanwhile quantizes the tokens, unless
/// `x` is empty.
void dispatch_tokens(const DeviceCall& call, const MoeParams& params, const Dispatch& dispatch, const FloatRows& x,
                     const CodeRows& to, const ExpertPrefetch& prefetch);

/// Whether scatter_tokens serves the call. Each of a token's pairs has a lane there.
inline bool can_scatter(const MoeParams& params, const FloatRows& x) {
  return x.aligned && params.dtype != DType::kFloat32 && params.top_k <= 32;
}

/// Follows a dispatch_tokens with neither `x` nor a prefetch. Quantizes each token into the rows of its pairs, or with
/// a null `row_of_pair` into its own.
void scatter_tokens(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_pair, const FloatRows& x,
                    const CodeRows& to);

/// Quantizes the gated activation of each row, whose up projection follows its gate, or the row itself if
/// `is_activated`.
///
/// This and `combine` follow a grouped GEMM directly, so they may read the routing before their pdl_wait.
void activate_and_quantize(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_pair,
                           const FloatRows& gates, bool is_activated, const CodeRows& to);

/// Writes each token's weighted sum of its pairs' results.
void combine(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_pair, const FloatRows& results);

}  // namespace narrows::moe
