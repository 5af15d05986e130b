// Sparse multi-head latent attention over one or two caches, for prefill and decode. See docs/ops/sparse-mla.md.
//
// R stands for the row axes of `q`: [T] or [B, S]. With [T] and no `cu_seqlens_q`, a call is in slot mode: indices are
// physical slots, and no mask applies. Index and length tensors are int32. Their values are not checked: bad ones give
// unspecified results, but no access out of bounds.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

/// All are unset in slot mode.
struct SparseMlaLengths {
  /// [B]: tokens in `kv`, this call's included. Plans and a paged `kv` need it. Unset means all that `kv` can hold.
  std::optional<Tensor> seq_lens;
  /// [B + 1]: each sequence's first row, for packed queries only.
  std::optional<Tensor> cu_seqlens_q;
  /// [B]: the rows that each sequence uses. Unset means all.
  std::optional<Tensor> q_lens;
  /// [B]: the tokens, before compression, that `compressed_kv` covers. Unset means `seq_lens`.
  std::optional<Tensor> compressed_seq_lens;
};

/// Slot mode allows only `batch_invariant` to be changed.
struct SparseMlaOptions {
  /// How far before and after its own position a row sees `kv`. -1 means no limit.
  int64_t window_left = -1;
  int64_t window_right = 0;
  /// Tokens per compressed KV token, 1 to 128.
  int64_t compress_ratio = 1;
  /// Whether a row sees only the compressed KV tokens that are complete at its position.
  bool compressed_causal = true;
  /// Gives a row the same bits alone and in any batch.
  bool batch_invariant = false;
};

/// What a plan must know of its calls' caches.
struct SparseMlaSources {
  /// The last axis of `indices`, if the calls have them.
  std::optional<int64_t> topk;
  bool has_compressed_kv = false;
  std::optional<int64_t> compressed_topk;
};

/// Each row's sequence, which spares a call the search for it, and the call that it was made for. A call checks it
/// against its own lengths, so a plan made from others changes nothing in the result.
struct SparseMlaPlan {
  /// Opaque: its size and contents may change between releases.
  Tensor storage;
  Shape q;
  std::optional<int64_t> sequences;  // Unset in slot mode.
  SparseMlaOptions options;
  SparseMlaSources sources;
};

struct SparseMlaArguments {
  /// bfloat16 or float16 [R, H, D]. H is 1 to 128, and D is 512 or 576. It is read in place if its rows and heads lie
  /// at multiples of 16 bytes.
  Tensor q;
  /// [blocks, P, W] with `block_table`, [tokens, W] with `cu_seqlens_kv`, and otherwise [B, Sk, W]. Slot mode takes
  /// either of the first two shapes. Axis 0 may have any stride, and the others are contiguous.
  Tensor kv;
  float softmax_scale = 0;
  std::optional<Tensor> sinks;  // float32 [H]
  SparseMlaLengths lengths;
  SparseMlaOptions options;

  /// [R, K] with K of 1 to 8192. Unset means all visible KV tokens.
  std::optional<Tensor> indices;
  std::optional<Tensor> block_table;    // [B, M]
  std::optional<Tensor> cu_seqlens_kv;  // [B + 1]
  /// The format of a uint8 cache, such as "v32_fp8". Unset means the type of `q`, with W = D.
  std::optional<std::string_view> kv_format;

  /// The second cache, described in the same way.
  std::optional<Tensor> compressed_kv;
  std::optional<Tensor> compressed_indices;
  std::optional<Tensor> compressed_block_table;
  std::optional<Tensor> cu_seqlens_compressed;
  std::optional<std::string_view> compressed_format;

  std::optional<SparseMlaPlan> plan;

  /// [R, H, 64]: the last dimensions of a query with D = 576. `q` then holds the first 512.
  std::optional<Tensor> q_rope = {};
  /// In a call with sequences, these put one cache in slot mode.
  bool kv_slot_mode = false;
  bool compressed_slot_mode = false;
};

/// Contiguous tensors. A row that attends to nothing is zero, and its `lse` is the sink, or -inf.
struct SparseMlaResult {
  Tensor out;  // [R, H, 512] of the type of `q`, at a multiple of 16 bytes, apart from the arguments.
  Tensor lse;  // float32 [R, H]: the logarithm of the softmax's sum, the sink included.
};

/// Attends to the chosen KV tokens of both caches under one softmax. V is the first 512 dimensions.
void sparse_mla(const Context& context, const SparseMlaArguments& arguments, const SparseMlaResult& result);

/// The most scratch memory that a call with that many heads takes on a GPU, unless an argument has to be copied. Zero
/// for the CPU, whose scratch does not come from Context::allocate.
int64_t sparse_mla_scratch_bytes(int64_t heads, Device device);

/// The size of a plan's storage for queries of shape `q`.
int64_t sparse_mla_plan_bytes(const Shape& q);

/// Fills `storage`, contiguous uint8 [sparse_mla_plan_bytes], with a plan for all calls that have these lengths,
/// options and sources. Of `q`, only the shape and the device are read.
SparseMlaPlan sparse_mla_plan(const Context& context, const Tensor& q, const SparseMlaLengths& lengths,
                              const SparseMlaOptions& options, const SparseMlaSources& sources, const Tensor& storage);

}  // namespace narrows
