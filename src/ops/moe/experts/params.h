// What every kernel of fused_moe receives. A slot is one of a token's top_k places, numbered token · top_k + place.
#pragma once

#include <cstdint>

#include "kernels/gemm/experts.h"

namespace narrows {

/// The GPU counts each expert's slots in shared memory.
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

  [[nodiscard]] NARROWS_INLINE int64_t slots() const { return tokens * top_k; }

  /// -1 if the slot adds nothing.
  [[nodiscard]] NARROWS_INLINE int expert(int64_t slot) const {
    const int64_t id = ids_are_int64 ? static_cast<const int64_t*>(ids)[slot] : static_cast<const int32_t*>(ids)[slot];
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  [[nodiscard]] NARROWS_INLINE float weight(int64_t slot) const { return load_float(weights, weight_dtype, slot); }
};

}  // namespace narrows
