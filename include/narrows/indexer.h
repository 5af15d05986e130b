// The lightning indexer of DeepSeek sparse attention: the best keys of each query. See docs/ops/indexer.md.
//
// R stands for the row axes of `q`: [T] when packed, [B, S] when batched. Index and length tensors are int32. Their
// values are not checked: bad ones give unspecified results, but no access out of bounds.
#pragma once

#include <cstdint>
#include <optional>

#include "narrows/context.h"
#include "narrows/tensor.h"

namespace narrows {

/// Which rows each of B sequences owns, and which keys they see.
struct IndexerLengths {
  /// [B]: tokens before compression, this call's included. Plans and paged keys need it. Unset means all keys.
  std::optional<Tensor> seq_lens;
  /// [B + 1]: each sequence's first row, for packed queries only.
  std::optional<Tensor> cu_seqlens_q;
  /// [B]: the rows that each sequence uses. Unset means all.
  std::optional<Tensor> q_lens;
  bool causal = true;
  /// Tokens per key, 1 to 128.
  int64_t compress_ratio = 1;
};

/// The keys that each row sees, and the call that this was worked out for.
struct IndexerPlan {
  /// Opaque: its size and contents may change between releases.
  Tensor storage;
  Shape query_axes;  // [R, H]
  int64_t sequences = 0;
  bool causal = true;
  int64_t compress_ratio = 1;
};

struct IndexerArguments {
  /// Codes [R, H, 128] as `quantize` writes them, so [R, H, 64] for MXFP4. H is 1 to 64.
  Tensor q;
  /// [blocks, P, 128] with `block_table`, [keys, 128] with `cu_seqlens_k`, and otherwise [B, Sk, 128]. Pages may lie
  /// any distance apart, but each is contiguous.
  Tensor k;
  Tensor weights;  // Floats [R, H].
  /// A float16 or float32 for each 128 codes, or one for all; or, for the MX types, a last axis of four E8M0 bytes.
  /// Except for those, `q_scale` may be left as Tensor{}, which means 1.
  Tensor q_scale;
  Tensor k_scale;
  int64_t topk = 0;  // 1 to 8192.

  IndexerLengths lengths;
  std::optional<Tensor> block_table;   // [B, M]
  std::optional<Tensor> cu_seqlens_k;  // [B + 1]

  /// [R, C]: the blocks of `candidate_size` keys that each row searches. C is 1 to 2048.
  std::optional<Tensor> candidates;
  /// How many such blocks to choose, 0 to 2048. A call cannot both take and choose candidates.
  int64_t num_candidates = 0;
  int64_t candidate_size = 8;  // A power of two, 1 to 64.

  std::optional<Tensor> index_offset;  // [R], added to each valid index.
  /// The lengths of a call that has no `seq_lens`. Otherwise the call's own lengths are used.
  std::optional<IndexerPlan> plan;
  /// Gives a row the same bits alone and in any batch. It slows a prompt on Hopper by a few percent.
  bool batch_invariant = false;
};

/// Rows end in -1 (-inf for scores) where there are too few keys. They are contiguous, and those of `indices` and
/// `candidates` may lie any one distance apart. No result may overlap another, or an input.
struct IndexerResult {
  Tensor indices;  // int32 [R, topk]
  /// Contiguous float32 [R, topk]. With it, rows are sorted by descending score. Without it, they are in any order.
  std::optional<Tensor> scores;
  /// int32 [R, num_candidates], unset if that is 0.
  std::optional<Tensor> candidates;
};

/// Ranks each row's keys by Σ_h weights[h] · max(0, q[h] · k), and keeps the best `topk`. The selection is exact: ties
/// go to the lower index, and NaN ranks last.
void indexer_topk(const Context& context, const IndexerArguments& arguments, const IndexerResult& out);

/// The most scratch memory that indexer_topk takes on a GPU for up to `rows` rows, if a sequence can hold up to `keys`
/// keys and no argument has to be copied.
int64_t indexer_scratch_bytes(int64_t rows, int64_t keys);

/// The size of a plan's storage for queries of shape `q`.
int64_t indexer_plan_bytes(const Shape& q);

/// Fills `storage`, contiguous uint8 [indexer_plan_bytes], with a plan for all calls that have these lengths. Of `q`,
/// only the row axes, the head count and the device are read.
IndexerPlan indexer_plan(const Context& context, const Tensor& q, const IndexerLengths& lengths, const Tensor& storage);

/// Writes the entries x of `indices` [R, K] with 0 ≤ x < (position + 1) / compress_ratio in rising order, and then -1.
/// `positions` is int32 or int64 [R], K is 1 to 8192, and `out` is contiguous int32 [R, K].
void prepare_indices(const Context& context, const Tensor& indices, const Tensor& positions, const Tensor& out,
                     int64_t compress_ratio = 1);

}  // namespace narrows
