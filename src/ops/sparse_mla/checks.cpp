#include "ops/sparse_mla/checks.h"

#include "core/views.h"
#include "ops/sparse_mla/params.h"

namespace narrows {
namespace {

constexpr std::string_view kInSlotMode = " in slot mode (q is [T, H, D], and there is no cu_seqlens_q)";
constexpr std::string_view kWithKvSlots = " with kv_slot_mode";
constexpr std::string_view kWithCompressedSlots = " with compressed_slot_mode";

bool is_slot_mode(const Tensor& q, const SparseMlaLengths& lengths) { return q.rank() == 3 && !lengths.cu_seqlens_q; }

template <class Value>
void check_absent(const Check& check, std::string_view name, const std::optional<Value>& value, std::string_view why) {
  check.that(!value, name, " cannot be given", why);
}

void check_no_window(const Check& check, const SparseMlaOptions& options, std::string_view why) {
  check.that(options.window_left == -1 && options.window_right == 0, "window must be (-1, 0)", why, ", got (",
             options.window_left, ", ", options.window_right, ")");
}

void check_no_compressed_mask(const Check& check, const SparseMlaLengths& lengths, const SparseMlaOptions& options,
                              std::string_view why) {
  check_absent(check, "compressed_seq_lens", lengths.compressed_seq_lens, why);
  check.that(options.compress_ratio == 1, "compress_ratio must be 1", why, ", got ", options.compress_ratio);
  check.that(options.compressed_causal, "compressed_causal must be true", why);
}

void check_slot_rows(const Check& check, const SparseMlaLengths& lengths, const SparseMlaOptions& options) {
  check_absent(check, "seq_lens", lengths.seq_lens, kInSlotMode);
  check_absent(check, "q_lens", lengths.q_lens, kInSlotMode);
  check_no_window(check, options, kInSlotMode);
  check_no_compressed_mask(check, lengths, options, kInSlotMode);
}

void check_rows(const SequenceCheck& check, const Tensor& q, const SparseMlaLengths& lengths,
                const SparseMlaOptions& options) {
  check.that((q.rank() == 3 || q.rank() == 4) && (q.shape[-1] == kMlaValueDims || q.shape[-1] == kMlaMaxDims),
             "q must be [T, H, D] or [B, S, H, D] with D = 512 or 576, got ", q.shape);
  check.range("the number of heads in q", q.shape[-2], 1, kMlaMaxHeads);
  check.range("the number of rows in q", count_query_rows(q.shape), 0, INT32_MAX / q.shape[-2]);
  if (is_slot_mode(q, lengths)) return check_slot_rows(check, lengths, options);
  check.lengths(q, lengths.cu_seqlens_q, lengths.q_lens, lengths.seq_lens);
  check.integers("compressed_seq_lens", lengths.compressed_seq_lens, {count_sequences(q, lengths.cu_seqlens_q)});
  check.that(options.window_left >= -1 && options.window_right >= -1, "window must hold numbers of -1 or more, got (",
             options.window_left, ", ", options.window_right, ")");
  check.range("compress_ratio", options.compress_ratio, 1, kMaxRatio);
}

void check_slot_layout(const SequenceCheck& check, const CacheArguments& cache, std::string_view why) {
  check_absent(check, cache.table_name, cache.block_table, why);
  check_absent(check, cache.starts_name, cache.starts, why);
  check.that(cache.indices.has_value(), cache.indices_name, " must be given", why);
  if (cache.keys.rank() == 2) return;
  check.that(cache.keys.rank() == 3, cache.name, " must be [slots, W] or [blocks, P, W]", why, ", got ",
             cache.keys.shape);
  check.pages(cache.name, cache.keys);
}

void check_16_bit_cache(const SequenceCheck& check, const CacheArguments& cache, const Tensor& q, int64_t dims) {
  const Tensor& keys = cache.keys;
  check.that(keys.dtype != DType::kUInt8, cache.format_name, " must be given, as ", cache.name, " is uint8");
  check.that(keys.dtype == q.dtype, cache.name, " must be uint8 or, like q, ", q.dtype, ", got ", keys.dtype);
  check.shape(cache.name, keys, replace_last(keys.shape, 1, {dims}));
  check.that(has_dense_blocks(keys), cache.name, " must be contiguous but for axis 0, got strides ", keys.strides);
}

void check_quantized_cache(const SequenceCheck& check, const CacheArguments& cache, const Tensor& q, int64_t dims) {
  const CacheFormat& format = parse_cache_format(check, cache.format_name, *cache.format);
  check.that(cache.keys.dtype == DType::kUInt8, cache.format_name, " is only for a uint8 cache, but ", cache.name,
             " is ", cache.keys.dtype);
  check.that(q.dtype == DType::kBFloat16, "q must be bfloat16 with ", cache.format_name, ", got ", q.dtype);
  check.that(dims == format.record().dims, cache.format_name, ' ', format.name,
             " needs q with D = ", format.record().dims, ", got ", dims);
  check_cache_pages(check, cache.name, cache.keys, format);
}

void check_cache(const SequenceCheck& check, const CacheArguments& cache, const SparseMlaArguments& a) {
  const std::optional<int64_t> sequences = sequences_of(a.q, a.lengths);
  if (sequences && !cache.slot_mode) {
    check.that(!cache.format || cache.block_table, cache.table_name, " must be given with ", cache.format_name);
    check.key_layout(cache, a.q, *sequences);
  } else {
    check_slot_layout(check, cache, sequences ? cache.in_slot_mode : kInSlotMode);
  }
  check.device(cache.name, cache.keys, a.q.device);
  (cache.format ? check_quantized_cache : check_16_bit_cache)(check, cache, a.q, key_dims(a));
  if (!cache.indices) return;
  const int64_t topk = check.integer_rows(cache.indices_name, *cache.indices, replace_last(a.q.shape, 2));
  check.that(topk >= 1 && topk <= kMlaMaxTopK, "the last axis of ", cache.indices_name, " must be 1 to ", kMlaMaxTopK,
             ", got ", topk);
}

void check_compressed(const SequenceCheck& check, const SparseMlaArguments& a) {
  if (a.compressed_kv) return check_cache(check, compressed_arguments(a), a);
  constexpr std::string_view kWhy = " without compressed_kv";
  check_absent(check, "compressed_indices", a.compressed_indices, kWhy);
  check_absent(check, "compressed_block_table", a.compressed_block_table, kWhy);
  check_absent(check, "cu_seqlens_compressed", a.cu_seqlens_compressed, kWhy);
  check_absent(check, "compressed_seq_lens", a.lengths.compressed_seq_lens, kWhy);
  check.that(!a.compressed_slot_mode, "compressed_slot_mode cannot be set", kWhy);
}

/// A cache in slot mode has no mask, and says nothing of the lengths that the other one's mask needs.
void check_slot_caches(const Check& check, const SparseMlaArguments& a) {
  if (a.compressed_slot_mode) check_no_compressed_mask(check, a.lengths, a.options, kWithCompressedSlots);
  if (!a.kv_slot_mode || is_slot_mode(a.q, a.lengths)) return;
  check_no_window(check, a.options, kWithKvSlots);
  check.that(!a.compressed_kv || a.compressed_slot_mode || a.lengths.seq_lens || a.lengths.compressed_seq_lens,
             "seq_lens or compressed_seq_lens must be given", kWithKvSlots);
}

void check_q_rope(const SequenceCheck& check, const Tensor& q, const Tensor& q_rope) {
  check.that(q.shape[-1] == kMlaValueDims, "q must have 512 dimensions with q_rope, got ", q.shape);
  check.dtype("q_rope", q_rope, {q.dtype});
  check.placed("q_rope", q_rope, replace_last(q.shape, 1, {kMlaRopeDims}));
}

/// A number that may be missing, as a message gives it.
struct OrNone {
  std::optional<int64_t> value;

  friend bool operator==(const OrNone&, const OrNone&) = default;
  friend std::ostream& operator<<(std::ostream& stream, const OrNone& number) {
    return number.value ? stream << *number.value : stream << "none";
  }
};

OrNone ratio_of(const SparseMlaOptions& options, const SparseMlaSources& sources) {
  return sources.has_compressed_kv ? OrNone{options.compress_ratio} : OrNone{};
}

void check_plan(const SequenceCheck& check, const SparseMlaArguments& a, const SparseMlaPlan& plan) {
  const SparseMlaSources sources = sources_of(a);
  check.planned("q of shape ", plan.q, a.q.shape);
  check.planned("B = ", OrNone{plan.sequences}, OrNone{sequences_of(a.q, a.lengths)});
  check.planned("window = ", Shape{plan.options.window_left, plan.options.window_right},
                Shape{a.options.window_left, a.options.window_right});
  check.planned("topk = ", OrNone{plan.sources.topk}, OrNone{sources.topk});
  check.planned("compress_ratio = ", ratio_of(plan.options, plan.sources), ratio_of(a.options, sources));
  check.planned("compressed_topk = ", OrNone{plan.sources.compressed_topk}, OrNone{sources.compressed_topk});
  if (a.compressed_kv)
    check.planned("compressed_causal = ", plan.options.compressed_causal, a.options.compressed_causal);
  check.planned("batch_invariant = ", plan.options.batch_invariant, a.options.batch_invariant);
  check.plan_storage("plan", plan.storage, sparse_mla_plan_bytes(a.q.shape));
}

void check_width(const SequenceCheck& check, std::string_view name, std::optional<int64_t> topk, bool slot_mode) {
  check.that(topk || !slot_mode, name, " must be given", kInSlotMode);
  if (topk) check.range(name, *topk, 1, kMlaMaxTopK);
}

}  // namespace

CacheArguments kv_arguments(const SparseMlaArguments& arguments) {
  const SparseMlaArguments& a = arguments;
  const KeyArguments keys{"kv", a.kv, "block_table", a.block_table, "cu_seqlens_kv", a.cu_seqlens_kv};
  return {keys, "indices", a.indices, "kv_format", a.kv_format, a.kv_slot_mode, kWithKvSlots};
}

CacheArguments compressed_arguments(const SparseMlaArguments& arguments) {
  const SparseMlaArguments& a = arguments;
  const KeyArguments keys{"compressed_kv",          *a.compressed_kv,        "compressed_block_table",
                          a.compressed_block_table, "cu_seqlens_compressed", a.cu_seqlens_compressed};
  return {keys,
          "compressed_indices",
          a.compressed_indices,
          "compressed_format",
          a.compressed_format,
          a.compressed_slot_mode,
          kWithCompressedSlots};
}

int64_t key_dims(const SparseMlaArguments& arguments) { return arguments.q_rope ? kMlaMaxDims : arguments.q.shape[-1]; }

SparseMlaSources sources_of(const SparseMlaArguments& arguments) {
  const auto width = [](const std::optional<Tensor>& indices) {
    return indices ? std::optional(indices->shape[-1]) : std::nullopt;
  };
  return {width(arguments.indices), arguments.compressed_kv.has_value(), width(arguments.compressed_indices)};
}

std::optional<int64_t> sequences_of(const Tensor& q, const SparseMlaLengths& lengths) {
  return is_slot_mode(q, lengths) ? std::nullopt : std::optional(count_sequences(q, lengths.cu_seqlens_q));
}

void check_sparse_mla(const SparseMlaArguments& arguments, const SparseMlaResult& result) {
  const SparseMlaArguments& a = arguments;
  const SequenceCheck check("sparse_mla", a.q.device);
  check.dtype("q", a.q, {DType::kBFloat16, DType::kFloat16});
  check_rows(check, a.q, a.lengths, a.options);
  if (a.q_rope) check_q_rope(check, a.q, *a.q_rope);
  check.that(a.softmax_scale > 0 && is_finite(a.softmax_scale), "softmax_scale must be positive and finite, got ",
             a.softmax_scale);
  if (a.sinks) {
    check.dtype("sinks", *a.sinks, {DType::kFloat32});
    check.placed("sinks", *a.sinks, {a.q.shape[-2]});
  }
  check_cache(check, kv_arguments(a), a);
  check.that(!a.block_table || a.lengths.seq_lens, "seq_lens must be given with block_table");
  check_compressed(check, a);
  check_slot_caches(check, a);
  if (a.plan) check_plan(check, a, *a.plan);
  check.output("result.out", result.out, a.q.dtype, replace_last(a.q.shape, 1, {kMlaValueDims}));
  check.that(is_aligned(result.out.data, kMlaAlignment), "result.out must start at a multiple of 16 bytes");
  check.that(result.out.data != a.q.data || result.out.numel() == 0, "result.out cannot be q itself");
  check.output("result.lse", result.lse, DType::kFloat32, replace_last(a.q.shape, 1));
}

void check_sparse_mla_plan(const Tensor& q, const SparseMlaLengths& lengths, const SparseMlaOptions& options,
                           const SparseMlaSources& sources, const Tensor& storage) {
  const SequenceCheck check("sparse_mla_plan", q.device);
  check_rows(check, q, lengths, options);
  const bool slot_mode = is_slot_mode(q, lengths);
  check.that(slot_mode || lengths.seq_lens, "seq_lens must be given, except", kInSlotMode);
  check_width(check, "topk", sources.topk, slot_mode);
  if (sources.has_compressed_kv) {
    check_width(check, "compressed_topk", sources.compressed_topk, slot_mode);
  } else {
    constexpr std::string_view kWhy = " without compress_ratio (has_compressed_kv in C++)";
    check_absent(check, "compressed_topk", sources.compressed_topk, kWhy);
    check_absent(check, "compressed_seq_lens", lengths.compressed_seq_lens, kWhy);
  }
  check.plan_storage("storage", storage, sparse_mla_plan_bytes(q.shape));
}

}  // namespace narrows
