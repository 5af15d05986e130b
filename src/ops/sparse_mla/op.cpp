#include "device/inputs.h"
#include "ops/sparse_mla/checks.h"
#include "ops/sparse_mla/kernels.h"

namespace narrows {
namespace {

SparseMlaBackend backend_for(Device device) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda()) return {plan_masks, sm90_sparse_mla};
  }
  return {plan_masks, cpu_sparse_mla};
}

int64_t count_query_rows(const Shape& q) { return replace_last(q, 2).product(); }

int64_t window_side(int64_t reach) { return smaller(reach, kMostKeys); }

int64_t window_width(const SparseMlaOptions& options) {
  if (options.window_left < 0 || options.window_right < 0) return kMostKeys;
  return smaller(window_side(options.window_left) + window_side(options.window_right) + 1, kMostKeys);
}

MlaWork describe_work(const Tensor& q, const SparseMlaLengths& lengths, const SparseMlaOptions& options,
                      const SparseMlaSources& sources) {
  const std::optional<int64_t> sequences = sequences_of(q, lengths);
  const int64_t compressed_terms = sources.has_compressed_kv ? sources.compressed_topk.value_or(kMostKeys) : 0;
  return {.rows = count_query_rows(q.shape),
          .sequences = sequences.value_or(1),
          .heads = static_cast<int32_t>(q.shape[-2]),
          .dims = static_cast<int32_t>(q.shape[-1]),
          .slot_mode = !sequences,
          .batch_invariant = options.batch_invariant,
          .most_kv_terms = static_cast<int32_t>(sources.topk.value_or(window_width(options))),
          .most_compressed_terms = static_cast<int32_t>(compressed_terms),
          .kv_indexed = sources.topk.has_value(),
          .compressed_indexed = sources.compressed_topk.has_value()};
}

KeyBlocks slot_blocks(const Shape& cache) {
  const int64_t page = cache.rank() == 3 ? cache[1] : 1;
  return {.blocks = cache[0],
          .block_keys = page,
          .paged = true,
          .page_size = Divisor(static_cast<int>(page)),
          .table_width = cache[0]};
}

MlaSource locate_source(Inputs& inputs, const CacheArguments& cache, bool slot_mode) {
  const Tensor& keys = cache.keys;
  MlaSource source{slot_mode ? slot_blocks(keys.shape) : inputs.blocks(keys.shape, cache.block_table, cache.starts)};
  source.data = static_cast<const uint8_t*>(keys.data);
  source.block_stride = keys.strides[0] * size_of(keys.dtype);
  if (cache.format) {
    const CacheFormat& format = *find_cache_format(*cache.format);
    source.encoding = format.encoding;
    source.layout = format.layout(keys.shape[1]);
  } else {
    const int64_t stride = cache.starts ? source.block_stride : keys.shape[-1] * size_of(keys.dtype);
    source.layout = {.data_stride = stride, .scale_stride = stride};
  }
  source.indices = inputs.integers(cache.indices);
  source.topk = cache.indices ? static_cast<int32_t>(cache.indices->shape[-1]) : 0;
  return source;
}

MlaRowMask* masks_in(const Tensor& plan) { return static_cast<MlaRowMask*>(plan.data); }
void* schedule_in(const Tensor& plan, const MlaWork& work) { return masks_in(plan) + work.rows; }

/// `kv` matters only without seq_lens.
MlaMasks describe_masks(Inputs& inputs, const Tensor& q, const SparseMlaLengths& lengths,
                        const SparseMlaOptions& options, const MlaWork& work, const KeyBlocks& kv, const Tensor& plan) {
  return {.queries = inputs.rows(q, lengths.cu_seqlens_q, lengths.q_lens),
          .seq_lens = inputs.integers(lengths.seq_lens),
          .kv = kv,
          .window_left = window_side(options.window_left),
          .window_right = window_side(options.window_right),
          .compressed_seq_lens = inputs.integers(lengths.compressed_seq_lens),
          .compress_ratio = work.most_compressed_terms > 0 ? options.compress_ratio : 0,
          .compressed_causal = options.compressed_causal,
          .masks = masks_in(plan)};
}

Tensor aligned_queries(const DeviceCall& call, const Tensor& q) {
  if (is_aligned(q.data, kMlaAlignment)) return call.contiguous(q);
  Tensor aligned = call.scratch(q.dtype, q.shape);
  call.copy(q, aligned);
  return aligned;
}

}  // namespace

void plan_masks(const DeviceCall& call, const MlaWork& work, const MlaMasks& masks, void* /*schedule*/) {
  constexpr int64_t kRowCost = 16;
  if (!work.slot_mode) call.for_each_index(work.rows, kRowCost, masks);
}

void sparse_mla_with(const SparseMlaBackend& backend, const Context& context, const SparseMlaArguments& arguments,
                     const SparseMlaResult& result) {
  const SparseMlaArguments& a = arguments;
  check_sparse_mla(a, result);
  if (result.lse.numel() == 0) return;
  const DeviceCall call(context, a.q.device);
  Inputs inputs(call);
  const MlaWork work = describe_work(a.q, a.lengths, a.options, sources_of(a));
  const Tensor q = aligned_queries(call, a.q);
  const Tensor plan = a.plan ? a.plan->storage : call.scratch(DType::kUInt8, {sparse_mla_plan_bytes(q.shape)});
  const SparseMlaParams params{
      .work = work,
      .dtype = q.dtype,
      .q = static_cast<const uint16_t*>(q.data),
      .softmax_scale = a.softmax_scale,
      .sinks = a.sinks ? static_cast<const float*>(inputs.keep(*a.sinks).data) : nullptr,
      .kv = locate_source(inputs, kv_arguments(a), work.slot_mode),
      .compressed = a.compressed_kv ? locate_source(inputs, compressed_arguments(a), work.slot_mode) : MlaSource{},
      .masks = masks_in(plan),
      .schedule = schedule_in(plan, work),
      .out = static_cast<uint16_t*>(result.out.data),
      .lse = static_cast<float*>(result.lse.data)};
  if (!a.plan) {
    backend.plan(call, work, describe_masks(inputs, q, a.lengths, a.options, work, params.kv, plan),
                 schedule_in(plan, work));
  }
  backend.attend(call, params);
}

void sparse_mla(const Context& context, const SparseMlaArguments& arguments, const SparseMlaResult& result) {
  sparse_mla_with(backend_for(arguments.q.device), context, arguments, result);
}

int64_t sparse_mla_plan_bytes(const Shape& q) {
  Check("sparse_mla_plan_bytes").that(q.rank() >= 3, "q must be [T, H, D] or [B, S, H, D], got ", q);
  return count_query_rows(q) * (int64_t{sizeof(MlaRowMask)} + kMlaScheduleBytesPerRow) + kMlaScheduleBytes;
}

SparseMlaPlan sparse_mla_plan(const Context& context, const Tensor& q, const SparseMlaLengths& lengths,
                              const SparseMlaOptions& options, const SparseMlaSources& sources, const Tensor& storage) {
  check_sparse_mla_plan(q, lengths, options, sources, storage);
  const MlaWork work = describe_work(q, lengths, options, sources);
  if (work.rows > 0) {
    const DeviceCall call(context, q.device);
    Inputs inputs(call);
    backend_for(q.device).plan(call, work, describe_masks(inputs, q, lengths, options, work, {}, storage),
                               schedule_in(storage, work));
  }
  return {storage, q.shape, sequences_of(q, lengths), options, sources};
}

}  // namespace narrows
