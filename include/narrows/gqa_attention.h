// Causal grouped-query attention of one sequence over a 16-bit cache, on the CPU. See docs/decoder.md.
#pragma once

#include <cstdint>
#include <optional>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

/// The tokens in a page of the cache.
inline constexpr int64_t kGqaPageTokens = 32;

/// All tensors are contiguous and on the CPU. H is a multiple of H_kv, and D a multiple of 16 that is at most 512.
struct GqaAttentionArguments {
  /// float32 [T, (H + 2 H_kv) · D]: each token's queries, keys and values.
  Tensor qkv;
  /// Both float16 or both bfloat16: [pages, H_kv, D, 32] and [pages, H_kv, 32, D]. Unused tokens may hold anything.
  Tensor key_cache;
  Tensor value_cache;
  /// The tokens that the cache holds already.
  int64_t position = 0;
  /// float32 [T, D / 2]. Columns i and i + D / 2 of a query or a key rotate together.
  Tensor cos;
  Tensor sin;
  /// float32 [T, H · D].
  Tensor out;
  /// Floats [D]: the weights of an RMSNorm of each head, before its rotation.
  std::optional<Tensor> q_norm = {};
  std::optional<Tensor> k_norm = {};
  float eps = 1e-6F;
  /// Unset means 1 / sqrt(D).
  std::optional<float> softmax_scale = {};
  /// How many tokens a query sees, its own included. Unset means all.
  std::optional<int64_t> window = {};
};

/// Appends the tokens' keys and values to the cache, and lets each token attend to itself and those before it.
void gqa_attention(const Context& context, const GqaAttentionArguments& arguments);

}  // namespace narrows
