#include "convert.h"

namespace narrows::bindings {
namespace {

using OptionalInteger = ffi::Optional<int64_t>;
using OptionalName = ffi::Optional<ffi::String>;

SparseMlaLengths lengths(const OptionalTensor& seq_lens, const OptionalTensor& cu_seqlens_q,
                         const OptionalTensor& q_lens, const OptionalTensor& compressed_seq_lens) {
  return {view("seq_lens", seq_lens), view("cu_seqlens_q", cu_seqlens_q), view("q_lens", q_lens),
          view("compressed_seq_lens", compressed_seq_lens)};
}

std::optional<int64_t> number(const OptionalInteger& value) {
  return value.has_value() ? std::optional(value.value()) : std::nullopt;
}

std::optional<std::string> text(const OptionalName& name) {
  return name.has_value() ? std::optional<std::string>(name.value()) : std::nullopt;
}

/// `made_for` is the other fields in the order below, with -1 for an unset one, and then the shape of q.
std::optional<SparseMlaPlan> view_plan(const OptionalTensor& storage, const ffi::Optional<ffi::Shape>& made_for) {
  if (!storage.has_value()) return std::nullopt;
  const ffi::Shape words = made_for.value();
  const auto if_set = [&](size_t word) { return words.at(word) < 0 ? std::nullopt : std::optional(words[word]); };
  const std::optional<int64_t> sequences = if_set(7);
  return SparseMlaPlan{.storage = view("plan", storage.value()),
                       .q = Shape(std::span(words.begin() + 8, words.end())),
                       .sequences = sequences,
                       .options = {words[0], words[1], if_set(2).value_or(1), words[3] != 0, words[4] != 0},
                       .sources = {if_set(5), if_set(2).has_value(), if_set(6)}};
}

void sparse_mla(ffi::TensorView q, ffi::TensorView kv, double softmax_scale, const OptionalTensor& sinks,
                const OptionalTensor& seq_lens, const OptionalTensor& cu_seqlens_q, const OptionalTensor& q_lens,
                const OptionalTensor& compressed_seq_lens, int64_t window_left, int64_t window_right,
                int64_t compress_ratio, bool compressed_causal, bool batch_invariant, const OptionalTensor& indices,
                const OptionalTensor& block_table, const OptionalTensor& cu_seqlens_kv, const OptionalName& kv_format,
                const OptionalTensor& compressed_kv, const OptionalTensor& compressed_indices,
                const OptionalTensor& compressed_block_table, const OptionalTensor& cu_seqlens_compressed,
                const OptionalName& compressed_format, const OptionalTensor& q_rope, bool kv_slot_mode,
                bool compressed_slot_mode, const OptionalTensor& plan, const ffi::Optional<ffi::Shape>& made_for,
                ffi::TensorView out, ffi::TensorView lse) {
  const std::optional<std::string> kv_name = text(kv_format);
  const std::optional<std::string> compressed_name = text(compressed_format);
  const SparseMlaArguments arguments{
      .q = view("q", q),
      .kv = view("kv", kv),
      .softmax_scale = static_cast<float>(softmax_scale),
      .sinks = view("sinks", sinks),
      .lengths = lengths(seq_lens, cu_seqlens_q, q_lens, compressed_seq_lens),
      .options = {window_left, window_right, compress_ratio, compressed_causal, batch_invariant},
      .indices = view("indices", indices),
      .block_table = view("block_table", block_table),
      .cu_seqlens_kv = view("cu_seqlens_kv", cu_seqlens_kv),
      .kv_format = kv_name,
      .compressed_kv = view("compressed_kv", compressed_kv),
      .compressed_indices = view("compressed_indices", compressed_indices),
      .compressed_block_table = view("compressed_block_table", compressed_block_table),
      .cu_seqlens_compressed = view("cu_seqlens_compressed", cu_seqlens_compressed),
      .compressed_format = compressed_name,
      .plan = view_plan(plan, made_for),
      .q_rope = view("q_rope", q_rope),
      .kv_slot_mode = kv_slot_mode,
      .compressed_slot_mode = compressed_slot_mode};
  narrows::sparse_mla(torch_context(arguments.q.device), arguments, {view("out", out), view("lse", lse)});
}

void sparse_mla_plan(ffi::TensorView q, const OptionalTensor& seq_lens, const OptionalTensor& cu_seqlens_q,
                     const OptionalTensor& q_lens, const OptionalTensor& compressed_seq_lens, int64_t window_left,
                     int64_t window_right, const OptionalInteger& compress_ratio, bool compressed_causal,
                     bool batch_invariant, const OptionalInteger& topk, const OptionalInteger& compressed_topk,
                     ffi::TensorView storage) {
  const Tensor queries = view_as("q", q, DType::kUInt8);  // A plan reads neither their type nor their values.
  narrows::sparse_mla_plan(torch_context(queries.device), queries,
                           lengths(seq_lens, cu_seqlens_q, q_lens, compressed_seq_lens),
                           {window_left, window_right, compress_ratio.value_or(1), compressed_causal, batch_invariant},
                           {number(topk), compress_ratio.has_value(), number(compressed_topk)}, view("plan", storage));
}

int64_t sparse_mla_scratch_bytes(int64_t heads, int gpu) {
  return narrows::sparse_mla_scratch_bytes(heads, gpu < 0 ? Device{} : Device{DeviceType::kCuda, gpu});
}

int64_t sparse_mla_plan_bytes(int64_t rows) { return narrows::sparse_mla_plan_bytes({rows, 1, 1}); }

}  // namespace

NARROWS_EXPORT(sparse_mla, sparse_mla);
NARROWS_EXPORT(sparse_mla_scratch_bytes, sparse_mla_scratch_bytes);
NARROWS_EXPORT(sparse_mla_plan, sparse_mla_plan);
NARROWS_EXPORT(sparse_mla_plan_bytes, sparse_mla_plan_bytes);

}  // namespace narrows::bindings
