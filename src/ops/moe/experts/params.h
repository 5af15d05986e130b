// What every kernel of fused_moe receives. A pair is a token and one of its top_k experts, numbered token · top_k + i.
// In batched_moe, each row of each expert is a token, and top_k is 1.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/fast_divmod.h"
#include "kernels/gemm/grouped_params.h"

namespace narrows {

/// The GPU counts each expert's pairs in shared memory.
inline constexpr int64_t kMaxExperts = 4096;

/// Null, or contiguous [experts, size].
struct ExpertBias {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t size = 0;

  [[nodiscard]] NARROWS_INLINE float at(int expert, int64_t column) const {
    return data == nullptr ? 0 : load_float(data, dtype, expert * size + column);
  }
};

struct MoeParams {
  int64_t tokens = 0;  // Each size is at least 1.
  int64_t top_k = 0;
  int64_t experts = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;

  /// Contiguous [tokens, top_k].
  const void* ids = nullptr;
  bool ids_are_int64 = false;
  const void* weights = nullptr;
  DType weight_dtype = DType::kFloat32;
  bool weights_on_input = false;
  /// batched_moe has these in place of ids and weights.
  const int32_t* counts = nullptr;
  FastDivmod rows_per_expert{1};

  GatedActivation activation = {};
  ExpertBias gate_up_bias = {};
  ExpertBias down_bias = {};
  void* out = nullptr;  // Contiguous [tokens, hidden].
  DType dtype = DType::kFloat32;

  [[nodiscard]] NARROWS_INLINE int64_t pairs() const { return tokens * top_k; }

  /// -1 if the pair adds nothing.
  [[nodiscard]] NARROWS_INLINE int expert(int64_t pair_index) const {
    return counts == nullptr ? routed_expert(pair_index) : batched_expert(static_cast<int>(pair_index));
  }

  [[nodiscard]] NARROWS_INLINE int batched_expert(int pair_index) const {
    const int expert = rows_per_expert.divide(pair_index);
    return pair_index - expert * rows_per_expert.value() < counts[expert] ? expert : -1;
  }

  [[nodiscard]] NARROWS_INLINE int routed_expert(int64_t pair_index) const {
    const int64_t id =
        ids_are_int64 ? static_cast<const int64_t*>(ids)[pair_index] : static_cast<const int32_t*>(ids)[pair_index];
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  /// Whether a token's row of `out` is written.
  [[nodiscard]] NARROWS_INLINE bool has_output(int64_t token) const { return counts == nullptr || expert(token) >= 0; }

  /// The first GEMM is linear, so the factor of a pair's input multiplies that GEMM's result.
  [[nodiscard]] NARROWS_INLINE float input_weight(int64_t pair_index) const {
    return weights_on_input ? load_float(weights, weight_dtype, pair_index) : 1;
  }

  [[nodiscard]] NARROWS_INLINE float output_weight(int64_t pair_index) const {
    return weights == nullptr || weights_on_input ? 1 : load_float(weights, weight_dtype, pair_index);
  }

  /// Whether nothing but SwiGLU lies between the two GEMMs.
  [[nodiscard]] NARROWS_INLINE bool is_plain_swiglu() const {
    return activation.function == Activation::kSilu && gate_up_bias.data == nullptr && !weights_on_input;
  }
};

}  // namespace narrows
