#include "ops/mla_preprocess/checks.h"

#include "core/sequence_check.h"
#include "core/views.h"
#include "formats/row_format.h"
#include "kernels/gemm/operands.h"

namespace narrows {
namespace {

class CallCheck : public SequenceCheck {
 public:
  CallCheck(const MlaLayout& layout, Device device) : SequenceCheck("mla_preprocess", device), layout_(layout) {}

  void inputs(const MlaPreprocessArguments& arguments) const {
    const Tensor& hidden = arguments.hidden;
    dtype("hidden", hidden, {layout_.dtype});
    that(hidden.rank() == 2 && hidden.shape[1] == layout_.hidden, "hidden must be [N, ", layout_.hidden, "], got ",
         hidden.shape);
    placed("hidden", hidden, hidden.shape);
    const int64_t tokens = hidden.shape[0];
    range("the number of tokens in hidden", tokens, 0, kMaxGemmSize);
    dtype("slot_mapping", arguments.slot_mapping, {DType::kInt32, DType::kInt64});
    placed("slot_mapping", arguments.slot_mapping, {tokens});
    that(arguments.cos.has_value() == arguments.sin.has_value(),
         "cos and sin must be given together, got only one of them");
    if (!arguments.cos) return;
    const Shape& table = arguments.cos->shape;
    that(table == Shape{tokens, layout_.rotary} || table == Shape{tokens, layout_.rotary / 2}, "cos must be [", tokens,
         ", ", layout_.rotary, "] or [", tokens, ", ", layout_.rotary / 2, "], got ", table);
    dtype("cos", *arguments.cos, {layout_.dtype, DType::kFloat32});
    dtype("sin", *arguments.sin, {layout_.dtype, DType::kFloat32});
    placed("cos", *arguments.cos, table);
    placed("sin", *arguments.sin, table);
  }

  void caches(const MlaPreprocessArguments& arguments) const {
    const Tensor& cache = arguments.kv_cache;
    dtype("kv_cache", cache, {layout_.dtype, DType::kInt8, DType::kUInt8});
    check_pages(*this, "kv_cache", cache);
    if (arguments.rope_cache) return split_caches(cache, *arguments.rope_cache);
    that(cache.dtype != DType::kInt8, "an int8 kv_cache needs a rope_cache, got none");
    that(arguments.cache_layout == CacheLayout::kRow, "cache_layout 'nz' needs a rope_cache, got none");
    if (cache.dtype != DType::kUInt8) {
      return placed("kv_cache", cache, replace_last(cache.shape, 1, {layout_.latent + layout_.rotary}));
    }
    const CacheFormat& format = *find_cache_format(kMlaFp8Format);
    const CacheRecord record = format.record();
    that(layout_.latent == record.coded_dims && layout_.latent + layout_.rotary == record.dims &&
             layout_.dtype == DType::kBFloat16,
         "a uint8 kv_cache needs weights with L = 512 and R = 64 in bfloat16, got ", layout_.latent, " and ",
         layout_.rotary, " in ", layout_.dtype);
    check_cache_pages(*this, "kv_cache", cache, format);
    placed("kv_cache", cache, cache.shape);
  }

  void results(const MlaPreprocessArguments& arguments, const MlaPreprocessResult& out) const {
    const int64_t tokens = arguments.hidden.shape[0];
    const bool split = arguments.rope_cache.has_value();
    output("q", out.q, arguments.kv_cache.dtype == DType::kInt8 ? DType::kInt8 : layout_.dtype,
           {tokens, layout_.heads, layout_.latent + (split ? 0 : layout_.rotary)});
    that(out.q_rope.has_value() == split, "q_rope must be given exactly if rope_cache is");
    if (split) output("q_rope", *out.q_rope, layout_.dtype, {tokens, layout_.heads, layout_.rotary});
    if (out.q_down) output("q_down", *out.q_down, layout_.dtype, {tokens, layout_.query_rank});
  }

 private:
  void split_caches(const Tensor& cache, const Tensor& rope_cache) const {
    that(cache.dtype != DType::kUInt8, "a uint8 kv_cache holds the rotary part too, got a rope_cache as well");
    placed("kv_cache", cache, replace_last(cache.shape, 1, {layout_.latent}));
    dtype("rope_cache", rope_cache, {layout_.dtype});
    placed("rope_cache", rope_cache, replace_last(cache.shape, 1, {layout_.rotary}));
    check_pages(*this, "rope_cache", rope_cache);
    that(cache.dtype != DType::kInt8 || (layout_.has(MlaLayout::kCacheScale) && layout_.has(MlaLayout::kQueryScales)),
         "an int8 kv_cache needs weights with both kv_cache_scale and q_scale, got none for ",
         layout_.has(MlaLayout::kCacheScale) ? "q_scale" : "kv_cache_scale");
  }

  const MlaLayout& layout_;
};

}  // namespace

CacheLayout parse_cache_layout(std::string_view name) {
  kMlaPreprocess.that(name == "row" || name == "nz", "cache_layout must be 'row' or 'nz', got '", name, "'");
  return name == "row" ? CacheLayout::kRow : CacheLayout::kNz;
}

void check_call(const MlaLayout& layout, Device device, const MlaPreprocessArguments& arguments,
                const MlaPreprocessResult& out) {
  const CallCheck check(layout, device);
  check.inputs(arguments);
  check.caches(arguments);
  check.results(arguments, out);
}

}  // namespace narrows
