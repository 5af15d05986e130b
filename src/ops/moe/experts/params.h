// What every kernel of fused_moe receives. A pair is a token and one of its top_k experts, numbered token · top_k + i.
#pragma once

#include <cstdint>

#include "kernels/gemm/grouped_params.h"

namespace narrows {

/// The GPU counts each expert's pairs in shared memory.
inline constexpr int64_t kMaxExperts = 4096;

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

  float limit = 0;      // Infinity if there is none.
  void* out = nullptr;  // Contiguous [tokens, hidden].
  DType dtype = DType::kFloat32;

  [[nodiscard]] NARROWS_INLINE int64_t pairs() const { return tokens * top_k; }

  /// -1 if the pair adds nothing.
  [[nodiscard]] NARROWS_INLINE int expert(int64_t pair_index) const {
    const int64_t id =
        ids_are_int64 ? static_cast<const int64_t*>(ids)[pair_index] : static_cast<const int32_t*>(ids)[pair_index];
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  [[nodiscard]] NARROWS_INLINE float weight(int64_t pair_index) const {
    return load_float(weights, weight_dtype, pair_index);
  }
};

}  // namespace narrows
