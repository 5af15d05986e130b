// Engram, the n-gram memory of DeepSeek V4.1. See docs/ops/engram.md.
#pragma once

#include <cstdint>
#include <optional>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

struct EngramHashArguments {
  /// int32 or int64 [T]. A negative id hides itself and all older ones.
  Tensor token_ids;
  /// int32 [B + 1].
  Tensor cu_seqlens_q;
  /// int64 [L, N], with N from 2 to 8.
  Tensor multipliers;
  /// int32 [L, N - 1, K].
  Tensor bucket_sizes;
  /// [B, N - 1] of the type of token_ids: the ids just before this call, oldest first. Unset means all -1.
  std::optional<Tensor> history;
  /// Stands in for hidden ids.
  int64_t pad_id = 0;
};

/// Writes each token's table rows to the contiguous int32 `out`, [T, L, (N - 1) · K]. A padding token gets -1.
void engram_hash(const Context& context, const EngramHashArguments& arguments, const Tensor& out);

/// Never copied. With ids on a GPU, either tensor may lie in pinned host memory, which must outlive the kernel.
struct EngramTable {
  /// int8, E4M3 or bfloat16 [R, D], with D a multiple of 32.
  Tensor table;
  /// For the 8-bit types: float32 or E8M0 (also as uint8) [R, D / 32].
  std::optional<Tensor> scales;
};

/// Decodes the rows at `ids`, int32 or int64 of any shape, into the contiguous bfloat16 `out` [..., D]. An id outside
/// the table gives zeros.
void engram_lookup(const Context& context, const Tensor& ids, const EngramTable& table, const Tensor& out);

struct EngramGateArguments {
  /// A float [T, M, H], with M from 1 to 8 and H a multiple of 8.
  Tensor residual;
  /// [T, M, H] and [T, H], of the same type.
  Tensor key;
  Tensor value;
  /// float32 [M, H].
  Tensor weight;
  /// uint8 [T]. A token with 0 is copied.
  std::optional<Tensor> token_mask;
  double eps = 1e-20;
};

/// Adds the gated value to each stream. `out` is contiguous, like the residual in shape and type, and overlaps no
/// input.
void engram_gate(const Context& context, const EngramGateArguments& arguments, const Tensor& out);

}  // namespace narrows
