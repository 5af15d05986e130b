#include "convert.h"

namespace narrows::bindings {
namespace {

IndexerLengths lengths(const OptionalTensor& seq_lens, const OptionalTensor& cu_seqlens_q, const OptionalTensor& q_lens,
                       bool causal, int64_t compress_ratio) {
  return {view("seq_lens", seq_lens), view("cu_seqlens_q", cu_seqlens_q), view("q_lens", q_lens), causal,
          compress_ratio};
}

/// `made_for` is the sequences, causal, compress_ratio, and then the query axes.
std::optional<IndexerPlan> view_plan(const OptionalTensor& storage, const ffi::Optional<ffi::Shape>& made_for) {
  if (!storage.has_value()) return std::nullopt;
  const ffi::Shape words = made_for.value();
  const int64_t compress_ratio = words.at(2);
  return IndexerPlan{view("plan", storage.value()), Shape(std::span(words.begin() + 3, words.end())), words[0],
                     words[1] != 0, compress_ratio};
}

void indexer_topk(ffi::TensorView q, ffi::TensorView k, int64_t topk, int64_t num_candidates, ffi::TensorView weights,
                  const OptionalTensor& q_scale, ffi::TensorView k_scale, const OptionalTensor& seq_lens,
                  const OptionalTensor& cu_seqlens_q, const OptionalTensor& q_lens, bool causal, int64_t compress_ratio,
                  const OptionalTensor& block_table, const OptionalTensor& cu_seqlens_k,
                  const OptionalTensor& candidates, int64_t candidate_size, const OptionalTensor& index_offset,
                  const OptionalTensor& plan, const ffi::Optional<ffi::Shape>& made_for, bool batch_invariant,
                  ffi::TensorView indices, const OptionalTensor& scores, const OptionalTensor& chosen) {
  const IndexerArguments arguments{.q = view("q", q),
                                   .k = view("k", k),
                                   .weights = view("weights", weights),
                                   .q_scale = view("q_scale", q_scale).value_or(Tensor{}),
                                   .k_scale = view("k_scale", k_scale),
                                   .topk = topk,
                                   .lengths = lengths(seq_lens, cu_seqlens_q, q_lens, causal, compress_ratio),
                                   .block_table = view("block_table", block_table),
                                   .cu_seqlens_k = view("cu_seqlens_k", cu_seqlens_k),
                                   .candidates = view("candidates", candidates),
                                   .num_candidates = num_candidates,
                                   .candidate_size = candidate_size,
                                   .index_offset = view("index_offset", index_offset),
                                   .plan = view_plan(plan, made_for),
                                   .batch_invariant = batch_invariant};
  narrows::indexer_topk(torch_context(arguments.q.device), arguments,
                        {view("out", indices), view("scores", scores), view("out_candidates", chosen)});
}

void indexer_plan(ffi::TensorView q, const OptionalTensor& seq_lens, const OptionalTensor& cu_seqlens_q,
                  const OptionalTensor& q_lens, bool causal, int64_t compress_ratio, ffi::TensorView storage) {
  const Tensor queries = view_as("q", q, DType::kUInt8);  // A plan reads neither their type nor their values.
  narrows::indexer_plan(torch_context(queries.device), queries,
                        lengths(seq_lens, cu_seqlens_q, q_lens, causal, compress_ratio), view("plan", storage));
}

void prepare_indices(ffi::TensorView indices, ffi::TensorView positions, int64_t compress_ratio, ffi::TensorView out) {
  const Tensor input = view("indices", indices);
  narrows::prepare_indices(torch_context(input.device), input, view("positions", positions), view("out", out),
                           compress_ratio);
}

}  // namespace

NARROWS_EXPORT(indexer_topk, indexer_topk);
NARROWS_EXPORT(indexer_scratch_bytes, indexer_scratch_bytes);
NARROWS_EXPORT(indexer_plan, indexer_plan);
NARROWS_EXPORT(prepare_indices, prepare_indices);

}  // namespace narrows::bindings
