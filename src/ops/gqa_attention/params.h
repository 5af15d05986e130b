// What the kernels of gqa_attention receive.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "cpu/dispatch.h"
#include "narrows/gqa_attention.h"

namespace narrows {

inline constexpr int64_t kGqaMaxHeadDim = 512;
/// The queries that the CPU kernel takes through the cache together.
inline constexpr int kGqaTileRows = 6;

struct HeadNorm {
  const void* weight = nullptr;  // Null for no norm.
  DType dtype = DType::kFloat32;
};

/// A KV head's rows are its queries: token t's are the rows t · group to (t + 1) · group - 1.
struct GqaParams {
  int64_t tokens = 0;
  int64_t kv_heads = 0;
  int64_t group = 0;
  int64_t dim = 0;
  int64_t position = 0;
  int64_t window = 0;
  const float* qkv = nullptr;
  const float* cos = nullptr;
  const float* sin = nullptr;
  HeadNorm q_norm = {};
  HeadNorm k_norm = {};
  float eps = 0;
  float softmax_scale = 0;
  DType cache_dtype = DType::kFloat16;
  uint16_t* keys = nullptr;
  uint16_t* values = nullptr;
  /// Scratch memory [kv_heads, rows, dim], for the rotated and scaled queries.
  float* queries = nullptr;
  float* out = nullptr;

  [[nodiscard]] NARROWS_INLINE int64_t heads() const { return kv_heads * group; }
  [[nodiscard]] NARROWS_INLINE int64_t rows() const { return tokens * group; }

  /// The heads of `qkv` count through the queries, the keys and the values.
  [[nodiscard]] NARROWS_INLINE const float* input(int64_t token, int64_t head) const {
    return qkv + (token * (heads() + 2 * kv_heads) + head) * dim;
  }
  [[nodiscard]] NARROWS_INLINE float* query(int64_t kv_head, int64_t row) const {
    return queries + (kv_head * rows() + row) * dim;
  }
  [[nodiscard]] NARROWS_INLINE float* result(int64_t kv_head, int64_t row) const {
    return out + (row / group * heads() + kv_head * group + row % group) * dim;
  }

  /// A key's columns lie kGqaPageTokens apart, and a value's are adjacent.
  [[nodiscard]] NARROWS_INLINE uint16_t* key(int64_t kv_head, int64_t index) const {
    return keys + page_start(kv_head, index) + index % kGqaPageTokens;
  }
  [[nodiscard]] NARROWS_INLINE uint16_t* value(int64_t kv_head, int64_t index) const {
    return values + page_start(kv_head, index) + index % kGqaPageTokens * dim;
  }

  /// A row sees the keys first_key to end_key - 1.
  [[nodiscard]] NARROWS_INLINE int64_t end_key(int64_t row) const { return position + row / group + 1; }
  [[nodiscard]] NARROWS_INLINE int64_t first_key(int64_t row) const {
    return larger<int64_t>(end_key(row) - window, 0);
  }

  /// The floats for one row's scores: whole pages, and one more for the softmax to pad.
  [[nodiscard]] NARROWS_INLINE int64_t score_stride() const {
    return round_up(position + tokens, kGqaPageTokens) + kGqaPageTokens;
  }

 private:
  [[nodiscard]] NARROWS_INLINE int64_t page_start(int64_t kv_head, int64_t index) const {
    return (index / kGqaPageTokens * kv_heads + kv_head) * kGqaPageTokens * dim;
  }
};

/// Writes a token's queries, and appends its key and value, for one KV head.
template <cpu::Isa kIsa>
void gqa_append_cpu(const GqaParams& params, int64_t token, int64_t kv_head);

/// Writes the results of up to kGqaTileRows rows. `scores` has score_stride() floats for each.
template <cpu::Isa kIsa>
void gqa_attend_cpu(const GqaParams& params, int64_t kv_head, int64_t first_row, float* scores);

}  // namespace narrows
