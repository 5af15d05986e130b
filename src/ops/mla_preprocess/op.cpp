// The stages of mla_preprocess. Each quantization scheme and cache format is just a RowFormat of a norm_rope_store
// pass.
#include "core/views.h"
#include "kernels/norm_rope_store/kernels.h"
#include "ops/mla_preprocess/checks.h"
#include "ops/mla_preprocess/params.h"
#include "ops/mla_preprocess/projection.h"

namespace narrows {
namespace {

/// Ascend's NZ layout: within a page, each kTileBytes of a row follow the same tile of the previous row.
RowFormat nz_format(RowFormat format, int64_t block_size) {
  format.codes.offset_stride = format.floats.offset_stride = RowFormat::kTileBytes;
  format.tile_stride = block_size * RowFormat::kTileBytes;
  return format;
}

class Stages {
 public:
  Stages(const DeviceCall& call, const MlaWeights::Packed& weights, const MlaPreprocessArguments& arguments,
         const MlaPreprocessResult& out)
      : call_(call),
        weights_(weights),
        layout_(MlaLayout::of(weights)),
        arguments_(arguments),
        out_(out),
        reference_(wants_reference(call)),
        tokens_(arguments.hidden.shape[0]),
        down_(
            projection(layout_.down_rows(), layout_.hidden, weights.qkv_down, MlaLayout::kDown, MlaLayout::kDownBias)),
        up_(projection(layout_.up_rows(), layout_.query_rank, weights.q_up, MlaLayout::kUp, MlaLayout::kUpBias)),
        hidden_(aligned(arguments.hidden, layout_.dtype)),
        slots_(call.contiguous(arguments.slot_mapping)) {
    if (!arguments.cos) return;
    const DType table_type = arguments.cos->dtype == arguments.sin->dtype ? arguments.cos->dtype : DType::kFloat32;
    cos_ = aligned(*arguments.cos, table_type);
    sin_ = aligned(*arguments.sin, table_type);
  }

  void run() {
    prepare_hidden();
    down_.run();
    finish_low_rank();
    up_.run();
    finish_queries();
  }

 private:
  [[nodiscard]] const float* find(MlaLayout::Section section) const { return layout_.find(weights_.storage, section); }

  [[nodiscard]] Projection projection(int64_t n, int64_t k, const std::optional<QuantizedWeight>& quantized,
                                      MlaLayout::Section floats, MlaLayout::Section bias) const {
    const GemmF16Params gemm{.tokens = tokens_,
                             .n = n,
                             .k = k,
                             .dtype = layout_.dtype,
                             .weights = layout_.find<uint16_t>(weights_.storage, floats),
                             .bias = find(bias)};
    return {call_, gemm, quantized, find(MlaLayout::kOnes)};
  }

  /// `tensor` or a copy of it that is contiguous, of that dtype, and aligned to 16 bytes.
  [[nodiscard]] Tensor aligned(const Tensor& tensor, DType dtype) const {
    if (is_aligned(tensor.data, 16)) return call_.contiguous(tensor, dtype);
    Tensor copy = call_.scratch(dtype, tensor.shape);
    call_.copy(tensor, copy);
    return copy;
  }

  template <class... Params>
  [[nodiscard]] bool fused_kernel_takes(const Params&... stages) const {
    return call_.on_gpu() && !reference_ && (has_vector_kernel(call_, stages) && ...);
  }

  void run_rows(const NormRopeStoreParams& params) const {
    reference_ ? norm_rope_store_reference(call_, params) : norm_rope_store(call_, params);
  }

  void prepare_hidden() {
    if (!down_.is_quantized()) return down_.use_input(hidden_.data);
    const NormRopeStoreParams params = rows(hidden_, 0, layout_.hidden, down_.allocate_input());
    if constexpr (kBuiltWithCuda) {
      if (fused_kernel_takes(params)) return quantize_hidden_cuda(call_, params);
    }
    run_rows(params);
  }

  void finish_low_rank() {
    const LowRankParams stages = {low_rank_query(), latent(), rotary_key()};
    if constexpr (kBuiltWithCuda) {
      if (fused_kernel_takes(stages.query, stages.latent, stages.rotary_key)) return low_rank_cuda(call_, stages);
    }
    for (const NormRopeStoreParams& params : {stages.query, stages.latent, stages.rotary_key}) run_rows(params);
  }

  /// Parameters that store a range of columns of the contiguous `matrix`.
  [[nodiscard]] NormRopeStoreParams rows(const Tensor& matrix, int64_t first, int64_t columns,
                                         const RowFormat& format) const {
    NormRopeStoreParams params;
    params.input = Floats{matrix.data, matrix.dtype}.from(first);
    params.tokens = tokens_;
    params.columns = columns;
    params.token_stride = matrix.shape[1];
    params.format = format;
    return params;
  }

  [[nodiscard]] NormRopeStoreParams cache_params(int64_t first, int64_t columns, const RowFormat& format) const {
    const bool is_nz = arguments_.cache_layout == CacheLayout::kNz;
    NormRopeStoreParams params =
        rows(down_.result(), first, columns, is_nz ? nz_format(format, arguments_.kv_cache.shape[1]) : format);
    params.slots = slots_of(slots_, arguments_.kv_cache);
    return params;
  }

  [[nodiscard]] Rope rope_params() const {
    const RopeStyle style = layout_.interleaved ? RopeStyle::kInterleavedToNeox : RopeStyle::kNeox;
    if (!arguments_.cos) return {layout_.rotary, style, {find(MlaLayout::kOnes)}, {find(MlaLayout::kZeros)}};
    return {.width = layout_.rotary,
            .style = style,
            .cos = {cos_.data, cos_.dtype},
            .sin = {sin_.data, sin_.dtype},
            .stride = cos_.shape[1],
            .second_offset = cos_.shape[1] - layout_.rotary / 2};
  }

  NormRopeStoreParams low_rank_query() {
    NormRopeStoreParams params = rows(down_.result(), 0, layout_.query_rank, up_.allocate_input());
    params.norm = {{find(MlaLayout::kQueryNorm)}, {find(MlaLayout::kQueryNormBias)}, layout_.eps, false};
    params.normalized = out_.q_down ? out_.q_down->data : nullptr;
    return params;
  }

  /// The format of the latent in kv_cache.
  [[nodiscard]] RowFormat latent_format() const {
    const Tensor& cache = arguments_.kv_cache;
    if (cache.dtype == DType::kUInt8) return cache_rows(cache, *find_cache_format(kMlaFp8Format));
    if (cache.dtype != DType::kInt8) return float_rows(cache);
    RowFormat format;
    format.coded = format.group_size = layout_.latent;
    format.static_scale = find(MlaLayout::kCacheScale);
    format.through_float16 = true;
    format.codes = plane_of(cache);
    return format;
  }

  [[nodiscard]] NormRopeStoreParams latent() const {
    NormRopeStoreParams params = cache_params(layout_.query_rank, layout_.latent, latent_format());
    params.norm = {{find(MlaLayout::kLatentNorm)}, {}, layout_.eps, arguments_.kv_cache.dtype != DType::kInt8};
    return params;
  }

  [[nodiscard]] NormRopeStoreParams rotary_key() const {
    const Tensor& cache = arguments_.kv_cache;
    RowFormat format = arguments_.rope_cache ? float_rows(*arguments_.rope_cache) : float_rows(cache, layout_.latent);
    if (cache.dtype == DType::kUInt8) {
      format.float_dtype = layout_.dtype;
      format.floats = latent_format().floats;
    }
    NormRopeStoreParams params = cache_params(layout_.query_rank + layout_.latent, layout_.rotary, format);
    params.rope = rope_params();
    return params;
  }

  /// Multiplies each head's q_nope by its W_UK, and applies RoPE to its q_rope.
  void finish_queries() const {
    const int64_t head_size = layout_.nope + layout_.rotary;
    NormRopeStoreParams query_rope = rows(up_.result(), layout_.nope, layout_.rotary,
                                          out_.q_rope ? float_rows(*out_.q_rope) : float_rows(out_.q, layout_.latent));
    query_rope.heads = layout_.heads;
    query_rope.head_stride = head_size;
    query_rope.rope = rope_params();
    const GemmF16Params absorb{.tokens = tokens_,
                               .batches = layout_.heads,
                               .n = layout_.latent,
                               .k = layout_.nope,
                               .dtype = layout_.dtype,
                               .x = up_.result().data,
                               .x_width = head_size,
                               .weights = layout_.find<uint16_t>(weights_.storage, MlaLayout::kKeys),
                               .layout = key_layout(call_),
                               .out = out_.q.data,
                               .out_width = out_.q.shape[2],
                               .out_scales = out_.q.dtype == DType::kInt8 ? find(MlaLayout::kQueryScales) : nullptr};
    if constexpr (kBuiltWithCuda) {
      if (call_.on_gpu() && !reference_ && sm90_can_absorb(absorb)) {
        return absorb_sm90(call_, absorb, query_rope);
      }
    }
    run_rows(query_rope);
    call_.on_gpu() || reference_ ? gemm_f16_reference(call_, absorb) : gemm_f16_cpu(call_, absorb);
  }

  const DeviceCall& call_;
  const MlaWeights::Packed& weights_;
  MlaLayout layout_;
  const MlaPreprocessArguments& arguments_;
  const MlaPreprocessResult& out_;
  bool reference_;
  int64_t tokens_;
  Projection down_;
  Projection up_;
  Tensor hidden_;
  Tensor slots_;
  Tensor cos_;
  Tensor sin_;
};

}  // namespace

void mla_preprocess(const Context& context, const MlaWeights& weights, const MlaPreprocessArguments& arguments,
                    const MlaPreprocessResult& out) {
  const MlaWeights::Packed& packed = weights.packed();
  check_call(MlaLayout::of(packed), packed.storage.device, arguments, out);
  const DeviceCall call(context, packed.storage.device);
  if (arguments.hidden.shape[0] > 0) Stages(call, packed, arguments, out).run();
}

}  // namespace narrows
