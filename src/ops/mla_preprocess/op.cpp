// The stages of mla_preprocess. Every mode and cache format is a RowFormat in one of their row jobs.
#include "core/views.h"
#include "kernels/norm_rope_store/run.h"
#include "ops/mla_preprocess/checks.h"
#include "ops/mla_preprocess/projection.h"
#include "ops/mla_preprocess/rows.h"

namespace narrows {
namespace {

/// Ascend's order: within a block, each kTileBytes of a row follow the same bytes of the row before.
RowFormat tiled(RowFormat format, int64_t block_size) {
  format.codes.place_stride = format.floats.place_stride = RowFormat::kTileBytes;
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
    const FloatProduct product{.tokens = tokens_,
                               .n = n,
                               .k = k,
                               .dtype = layout_.dtype,
                               .weights = layout_.find<uint16_t>(weights_.storage, floats),
                               .bias = find(bias)};
    return {call_, product, quantized, find(MlaLayout::kOnes)};
  }

  /// `tensor` or a copy: contiguous, of that type, and at a multiple of 16 bytes.
  [[nodiscard]] Tensor aligned(const Tensor& tensor, DType dtype) const {
    if (is_aligned(tensor.data, 16)) return call_.contiguous(tensor, dtype);
    Tensor copy = call_.scratch(dtype, tensor.shape);
    call_.copy(tensor, copy);
    return copy;
  }

  template <class... Jobs>
  [[nodiscard]] bool sm90_takes(const Jobs&... jobs) const {
    return call_.on_gpu() && !reference_ && (has_fast_kernel(call_, jobs) && ...);
  }

  void run_job(const RowJob& job) const { reference_ ? run_rows_reference(call_, job) : run_rows(call_, job); }

  void prepare_hidden() {
    if (!down_.is_quantized()) return down_.use_input(hidden_.data);
    const RowJob job = rows(hidden_, 0, layout_.hidden, down_.allocate_input());
    if constexpr (kBuiltWithCuda) {
      if (sm90_takes(job)) return quantize_hidden_sm90(call_, job);
    }
    run_job(job);
  }

  void finish_low_rank() {
    const LowRankJobs jobs = {low_rank_query(), latent(), rotary_key()};
    if constexpr (kBuiltWithCuda) {
      if (sm90_takes(jobs.query, jobs.latent, jobs.rotary_key)) return run_low_rank_sm90(call_, jobs);
    }
    for (const RowJob& job : {jobs.query, jobs.latent, jobs.rotary_key}) run_job(job);
  }

  /// Stores some columns of the contiguous `matrix`.
  [[nodiscard]] RowJob rows(const Tensor& matrix, int64_t first, int64_t columns, const RowFormat& format) const {
    RowJob job;
    job.input = Floats{matrix.data, matrix.dtype}.from(first);
    job.tokens = tokens_;
    job.columns = columns;
    job.token_stride = matrix.shape[1];
    job.format = format;
    return job;
  }

  [[nodiscard]] RowJob cache_job(int64_t first, int64_t columns, const RowFormat& format) const {
    const bool is_tiled = arguments_.cache_layout == CacheLayout::kNz;
    RowJob job = rows(down_.result(), first, columns, is_tiled ? tiled(format, arguments_.kv_cache.shape[1]) : format);
    job.slots = slots_of(slots_, arguments_.kv_cache);
    return job;
  }

  [[nodiscard]] Rotation rotation() const {
    const Pairing pairing = layout_.interleaved ? Pairing::kAdjacentToHalves : Pairing::kHalves;
    if (!arguments_.cos) return {layout_.rotary, pairing, {find(MlaLayout::kOnes)}, {find(MlaLayout::kZeros)}};
    return {.width = layout_.rotary,
            .pairing = pairing,
            .cos = {cos_.data, cos_.dtype},
            .sin = {sin_.data, sin_.dtype},
            .stride = cos_.shape[1],
            .second_entries = cos_.shape[1] - layout_.rotary / 2};
  }

  RowJob low_rank_query() {
    RowJob job = rows(down_.result(), 0, layout_.query_rank, up_.allocate_input());
    job.norm = {{find(MlaLayout::kQueryNorm)}, {find(MlaLayout::kQueryNormBias)}, layout_.eps, false};
    job.normalized = out_.q_down ? out_.q_down->data : nullptr;
    return job;
  }

  /// The format of kv_cache. For floats that is the format of any of their columns.
  [[nodiscard]] RowFormat latent_format() const {
    const Tensor& cache = arguments_.kv_cache;
    if (cache.dtype == DType::kUInt8) return cache_rows(cache, *find_cache_format(kMlaFp8Format));
    if (cache.dtype != DType::kInt8) return float_rows(cache);
    RowFormat format;
    format.coded = format.group_size = layout_.latent;
    format.given = find(MlaLayout::kCacheScale);
    format.through_float16 = true;
    format.codes = plane_of(cache);
    return format;
  }

  [[nodiscard]] RowJob latent() const {
    RowJob job = cache_job(layout_.query_rank, layout_.latent, latent_format());
    job.norm = {{find(MlaLayout::kLatentNorm)}, {}, layout_.eps, arguments_.kv_cache.dtype != DType::kInt8};
    return job;
  }

  [[nodiscard]] RowJob rotary_key() const {
    const Tensor& cache = arguments_.kv_cache;
    RowFormat format = arguments_.rope_cache ? float_rows(*arguments_.rope_cache) : float_rows(cache, layout_.latent);
    if (cache.dtype == DType::kUInt8) {
      format.float_dtype = layout_.dtype;
      format.floats = latent_format().floats;
    }
    RowJob job = cache_job(layout_.query_rank + layout_.latent, layout_.rotary, format);
    job.rotation = rotation();
    return job;
  }

  /// Folds the key rows into the plain part of each head, and rotates the rest.
  void finish_queries() const {
    const int64_t head_size = layout_.plain + layout_.rotary;
    RowJob turning = rows(up_.result(), layout_.plain, layout_.rotary,
                          out_.q_rope ? float_rows(*out_.q_rope) : float_rows(out_.q, layout_.latent));
    turning.heads = layout_.heads;
    turning.head_stride = head_size;
    turning.rotation = rotation();
    const FloatProduct folding{.tokens = tokens_,
                               .batches = layout_.heads,
                               .n = layout_.latent,
                               .k = layout_.plain,
                               .dtype = layout_.dtype,
                               .x = up_.result().data,
                               .x_width = head_size,
                               .weights = layout_.find<uint16_t>(weights_.storage, MlaLayout::kKeys),
                               .layout = key_layout(call_),
                               .out = out_.q.data,
                               .out_width = out_.q.shape[2],
                               .out_scales = out_.q.dtype == DType::kInt8 ? find(MlaLayout::kQueryScales) : nullptr};
    if constexpr (kBuiltWithCuda) {
      if (call_.on_gpu() && !reference_ && sm90_can_absorb(folding)) {
        return absorb_sm90(call_, folding, turning);
      }
    }
    run_job(turning);
    call_.on_gpu() || reference_ ? multiply_reference(call_, folding) : multiply_on_cpu(call_, folding);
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
