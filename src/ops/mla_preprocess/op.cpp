// The stages of mla_preprocess. Each quantization scheme and cache format is just a RowFormat of a norm_rope_store
// pass.
#include "core/views.h"
#include "kernels/norm_rope_store/kernels.h"
#include "ops/mla_preprocess/checks.h"
#include "ops/mla_preprocess/params.h"
#include "ops/mla_preprocess/projection.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

/// Ascend's NZ layout: within a page, each kTileBytes of a row follow the same tile of the previous row.
RowFormat nz_format(RowFormat format, int64_t block_size) {
  format.codes.offset_stride = format.floats.offset_stride = RowFormat::kTileBytes;
  format.tile_stride = block_size * RowFormat::kTileBytes;
  return format;
}

struct MlaParams {
  const MlaWeights::Packed& weights;
  const MlaLayout& layout;
  const MlaPreprocessArguments& arguments;
  const MlaPreprocessResult& out;
};

/// The entries of the kernel table. Each is a choice of kernels for the stages around the two projections.
enum class Backend { kSm90, kCuda, kCpu, kReference };

class Stages {
 public:
  Stages(const DeviceCall& call, const MlaParams& params, Backend backend)
      : call_(call),
        weights_(params.weights),
        layout_(params.layout),
        arguments_(params.arguments),
        out_(params.out),
        backend_(backend),
        tokens_(arguments_.hidden.shape[0]),
        down_(
            projection(layout_.down_rows(), layout_.hidden, weights_.qkv_down, MlaLayout::kDown, MlaLayout::kDownBias)),
        up_(projection(layout_.up_rows(), layout_.query_rank, weights_.q_up, MlaLayout::kUp, MlaLayout::kUpBias)),
        hidden_(aligned(arguments_.hidden, layout_.dtype)),
        slots_(call.contiguous(arguments_.slot_mapping)) {
    if (!arguments_.cos) return;
    const DType table_type = arguments_.cos->dtype == arguments_.sin->dtype ? arguments_.cos->dtype : DType::kFloat32;
    cos_ = aligned(*arguments_.cos, table_type);
    sin_ = aligned(*arguments_.sin, table_type);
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

  /// Passes that the specialized GPU kernels cannot take, such as a row of over 8192 columns, go to run_rows.
  template <class... Params>
  [[nodiscard]] bool fused_kernel_takes(const Params&... passes) const {
    return (backend_ == Backend::kSm90 || backend_ == Backend::kCuda) &&
           (vector_kernel_unsupported_reason(call_, passes).empty() && ...);
  }

  void run_rows(const NormRopeStoreParams& params) const {
    norm_rope_store(kMlaPreprocess, call_, params, backend_ == Backend::kReference ? "reference" : "");
  }

  void prepare_hidden() {
    if (!down_.quantizes_input()) return down_.use_input(hidden_.data);
    const NormRopeStoreParams params = rows(hidden_, 0, layout_.hidden, down_.allocate_input());
    if constexpr (kBuiltWithCuda) {
      if (fused_kernel_takes(params)) return quantize_hidden_cuda(call_, params);
    }
    run_rows(params);
  }

  void finish_low_rank() {
    const LowRankParams passes = {low_rank_query(), latent(), rotary_key()};
    if constexpr (kBuiltWithCuda) {
      if (fused_kernel_takes(passes.query, passes.latent, passes.rotary_key)) return low_rank_cuda(call_, passes);
    }
    for (const NormRopeStoreParams& params : {passes.query, passes.latent, passes.rotary_key}) run_rows(params);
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
    if constexpr (NARROWS_WITH_SM90) {
      if (backend_ == Backend::kSm90) return absorb_sm90(call_, absorb, query_rope);
    }
    if constexpr (kBuiltWithCuda) {
      if (backend_ == Backend::kCuda) return absorb_cuda(call_, absorb, query_rope);
    }
    run_rows(query_rope);
    backend_ == Backend::kCpu ? gemm_f16_cpu(call_, absorb) : gemm_f16_reference(call_, absorb);
  }

  const DeviceCall& call_;
  const MlaWeights::Packed& weights_;
  const MlaLayout& layout_;
  const MlaPreprocessArguments& arguments_;
  const MlaPreprocessResult& out_;
  Backend backend_;
  int64_t tokens_;
  Projection down_;
  Projection up_;
  Tensor hidden_;
  Tensor slots_;
  Tensor cos_;
  Tensor sin_;
};

template <Backend kBackend>
void run_stages(const DeviceCall& call, const MlaParams& params) {
  // A name forced on this operator is one of its own table, so the stages choose from theirs without it.
  Context context = call.context();
  context.forced_kernels = {};
  if (kBackend == Backend::kReference) context.gemm_backend = GemmBackend::kReference;
  const DeviceCall stage_call(context, call.device());
  Stages(stage_call, params, kBackend).run();
}

#if NARROWS_WITH_SM90
std::string_view sm90_unsupported_reason(const DeviceCall& /*call*/, const MlaParams& params) {
  const MlaLayout& layout = params.layout;
  return absorb_sm90_unsupported_reason({.tokens = params.arguments.hidden.shape[0],
                                         .batches = layout.heads,
                                         .n = layout.latent,
                                         .k = layout.nope,
                                         .x_width = layout.nope + layout.rotary});
}
#endif

constexpr Kernel<MlaParams> kKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, run_stages<Backend::kSm90>, sm90_unsupported_reason},
#endif
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, run_stages<Backend::kCuda>},
#endif
    {"cpu", Arch::kCpu, run_stages<Backend::kCpu>},
    {"reference", Arch::kAny, run_stages<Backend::kReference>},
};

}  // namespace

void mla_preprocess(const Context& context, const MlaWeights& weights, const MlaPreprocessArguments& arguments,
                    const MlaPreprocessResult& out) {
  const MlaWeights::Packed& packed = weights.packed();
  const MlaLayout layout = MlaLayout::of(packed);
  check_call(layout, packed.storage.device, arguments, out);
  const DeviceCall call(context, packed.storage.device);
  if (arguments.hidden.shape[0] == 0) return;
  run_kernel(kMlaPreprocess, kKernels, call, MlaParams{packed, layout, arguments, out},
             wants_reference(call) ? "reference" : "");
}

}  // namespace narrows
