#include "ops/indexer/checks.h"

#include <bit>

#include "core/sequence_check.h"
#include "core/views.h"
#include "ops/indexer/params.h"

namespace narrows {
namespace {

void check_rows(const SequenceCheck& check, const Tensor& q, const IndexerLengths& lengths) {
  check.that(q.rank() == 3 || q.rank() == 4, "q must be [T, H, 128] or [B, S, H, 128], got ", q.shape);
  check.range("the number of heads in q", q.shape[-2], 1, kMaxHeads);
  check.range("the number of rows in q", count_query_rows(q.shape), 0, INT32_MAX);
  check.range("compress_ratio", lengths.compress_ratio, 1, kMaxRatio);
  check.lengths(q, lengths.cu_seqlens_q, lengths.q_lens, lengths.seq_lens);
  check.range("the number of sequences", count_sequences(q, lengths), 0, INT32_MAX);
}

CodeType code_type(const Tensor& q, const Tensor& scale) {
  if (q.dtype == DType::kInt8) return CodeType::kInt8;
  if (q.dtype == DType::kFloat8E4M3) return size_of(scale.dtype) == 1 ? CodeType::kMxFp8 : CodeType::kFp8;
  return q.shape[-1] == kHeadSize / 2 ? CodeType::kMxFp4 : CodeType::kHiFloat8;
}

void check_scale(const SequenceCheck& check, std::string_view name, const Tensor& scale, const Tensor& codes,
                 CodeType type) {
  if (is_mx(type)) {
    check.dtype(name, scale, {DType::kFloat8E8M0, DType::kUInt8});
    check.placed(name, scale, replace_last(codes.shape, 1, {kMxGroups}));
  } else {
    check.dtype(name, scale, {DType::kFloat16, DType::kFloat32});
    check.placed(name, scale, scale.numel() == 1 ? scale.shape : replace_last(codes.shape, 1));
  }
}

void check_keys(const SequenceCheck& check, const IndexerArguments& a) {
  check.key_layout({"k", a.k, "block_table", a.block_table, "cu_seqlens_k", a.cu_seqlens_k}, a.q,
                   count_sequences(a.q, a.lengths));
  if (a.block_table) {
    check.that(a.lengths.seq_lens.has_value(), "seq_lens must be given with block_table");
    check.that(has_dense_blocks(a.k_scale), "k_scale must have contiguous pages, got strides ", a.k_scale.strides);
  }
  check.dtype("k", a.k, {a.q.dtype});
  check.placed("k", a.k, replace_last(a.k.shape, 1, {a.q.shape[-1]}));
}

/// Rows that lie any one distance apart, without overlapping.
void check_output_rows(const SequenceCheck& check, std::string_view name, const Tensor& out, const Shape& shape) {
  check.dtype(name, out, {DType::kInt32});
  check.placed(name, out, shape);
  check.that(has_dense_rows(out) && row_stride(out) >= shape[-1], name,
             " must have contiguous rows that lie one distance apart and do not overlap, got strides ", out.strides,
             " for shape ", shape);
}

void check_selection(const SequenceCheck& check, const IndexerArguments& a, const IndexerResult& out) {
  const Shape rows = replace_last(a.q.shape, 2);
  check.range("topk", a.topk, 1, kMaxTopK);
  check.range("num_candidates", a.num_candidates, 0, kMaxCandidates);
  check.that(a.candidate_size <= kMaxCandidateSize && a.candidate_size > 0 &&
                 std::has_single_bit(static_cast<uint64_t>(a.candidate_size)),
             "candidate_size must be 1, 2, 4, 8, 16, 32 or 64, got ", a.candidate_size);
  if (a.candidates) {
    check.that(a.num_candidates == 0, "num_candidates must be 0 when candidates is given, got ", a.num_candidates);
    check.range("the last axis of candidates", check.integer_rows("candidates", *a.candidates, rows), 1,
                kMaxCandidates);
  }
  check.integers("index_offset", a.index_offset, rows);

  check_output_rows(check, "out.indices", out.indices, replace_last(rows, 0, {a.topk}));
  if (out.scores) check.output("out.scores", *out.scores, DType::kFloat32, out.indices.shape);
  check.that(out.candidates.has_value() == (a.num_candidates > 0),
             "out.candidates must be given if and only if num_candidates is above 0, got ", a.num_candidates);
  if (out.candidates) {
    check_output_rows(check, "out.candidates", *out.candidates, replace_last(rows, 0, {a.num_candidates}));
  }
}

void check_storage(const SequenceCheck& check, std::string_view name, const Tensor& storage, const Tensor& q) {
  check.plan_storage(name, storage, indexer_plan_bytes(q.shape));
}

void check_plan(const SequenceCheck& check, const IndexerArguments& a, const IndexerPlan& plan) {
  check.planned("rows and heads ", plan.query_axes, replace_last(a.q.shape, 1));
  check.planned("B = ", plan.sequences, count_sequences(a.q, a.lengths));
  check.planned("causal = ", plan.causal, a.lengths.causal);
  check.planned("compress_ratio = ", plan.compress_ratio, a.lengths.compress_ratio);
  check_storage(check, "plan", plan.storage, a.q);
}

}  // namespace

CodeType check_indexer_topk(const IndexerArguments& arguments, const IndexerResult& out) {
  const Tensor& q = arguments.q;
  const SequenceCheck check("indexer_topk", q.device);
  check_rows(check, q, arguments.lengths);
  check.dtype("q", q, {DType::kInt8, DType::kFloat8E4M3, DType::kUInt8});
  const CodeType type = code_type(q, has_q_scale(arguments) ? arguments.q_scale : arguments.k_scale);
  check.shape("q", q, replace_last(q.shape, 1, {kHeadSize / codes_per_byte(type)}));
  check_keys(check, arguments);
  check.floating("weights", arguments.weights);
  check.placed("weights", arguments.weights, replace_last(q.shape, 1));
  check.that(has_q_scale(arguments) || !is_mx(type), "q_scale must be given for MXFP8 and MXFP4");
  if (has_q_scale(arguments)) check_scale(check, "q_scale", arguments.q_scale, q, type);
  check_scale(check, "k_scale", arguments.k_scale, arguments.k, type);
  check_selection(check, arguments, out);
  if (arguments.plan) check_plan(check, arguments, *arguments.plan);
  return type;
}

void check_indexer_plan(const Tensor& q, const IndexerLengths& lengths, const Tensor& storage) {
  const SequenceCheck check("indexer_plan", q.device);
  check_rows(check, q, lengths);
  check.that(lengths.seq_lens.has_value(), "seq_lens must be given");
  check_storage(check, "storage", storage, q);
}

void check_indexer_scratch(int64_t rows, int64_t keys) {
  const SequenceCheck check("indexer_scratch_bytes", {});
  check.range("rows", rows, 0, INT32_MAX);
  check.range("keys", keys, 0, kMaxKeys);
}

void check_prepare_indices(const Tensor& indices, const Tensor& positions, const Tensor& out, int64_t compress_ratio) {
  const SequenceCheck check("prepare_indices", indices.device);
  check.dtype("indices", indices, {DType::kInt32});
  check.that(indices.rank() == 2 || indices.rank() == 3, "indices must be [T, K] or [B, S, K], got ", indices.shape);
  check.range("the last axis of indices", indices.shape[-1], 1, kMaxTopK);
  check.dtype("positions", positions, {DType::kInt32, DType::kInt64});
  check.placed("positions", positions, replace_last(indices.shape, 1));
  check.range("compress_ratio", compress_ratio, 1, kMaxRatio);
  check.output("out", out, DType::kInt32, indices.shape);
}

}  // namespace narrows
