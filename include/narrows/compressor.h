// The KV compressor of DeepSeek V4 and V4.1. See docs/ops/compress-kv.md.
#pragma once

#include <cstdint>
#include <optional>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

/// There are T token rows and B requests. A latent has D channels, and a token has W: 2D with `overlap`, or else D.
struct CompressKvArguments {
  /// A float [T, W].
  Tensor kv;
  /// A float [D].
  Tensor norm_weight;
  /// int32 [B + 1]: each request's first row. Rows from the last entry on are padding.
  Tensor cu_seqlens_q;
  /// int32 [B]: the tokens that each request had before this call.
  Tensor start_positions;

  /// A ratio of 1 takes none of these four, and any other needs the first three. The logits, like `kv`.
  std::optional<Tensor> gate;
  /// float32 [blocks, S, 2W], changed in place. A row is a token's `kv` and then its `gate`.
  std::optional<Tensor> state;
  /// int32 [B, n]. Position p of request b lies at state[block_table[b, p / S % n], p % S]. -1 means no block.
  std::optional<Tensor> block_table;
  /// float32 [ratio, W], added to the logits.
  std::optional<Tensor> position_bias;

  int64_t ratio = 1;
  bool overlap = false;
  double eps = 1e-6;
};

/// Contiguous tensors of G = min(T, T / ratio + B) rows. The finished groups come first, by request and position.
struct CompressedKv {
  /// [G, D], of the type of `norm_weight`. Other rows are 0.
  Tensor latent;
  /// int32 [G]: the position of each group's first token. Other rows are -1.
  Tensor positions;
  /// int32 [G]: the row of `kv` that holds each group's last token. Other rows are -1.
  Tensor token_index;
};

/// Pools and normalizes each group of `ratio` tokens that this call finishes, and then stores the newest tokens.
void compress_kv(const Context& context, const CompressKvArguments& arguments, const CompressedKv& result);

}  // namespace narrows
