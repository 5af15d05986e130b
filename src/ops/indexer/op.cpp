#include "core/check.h"
#include "core/views.h"
#include "formats/scale_dtype.h"
#include "ops/indexer/checks.h"
#include "ops/indexer/kernels.h"
#include "ops/indexer/reference.h"
#include "runtime/inputs.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

void reference_indexer(const DeviceCall& call, const IndexerParams& params) {
  const Tensor sort_keys = call.scratch(DType::kInt64, {params.rows, params.topk + params.num_candidates});
  call.fill_zero(sort_keys);
  call.for_each_index(params.rows, params.topk * params.heads * kHeadSize,
                      IndexerReference{params, static_cast<SortKey*>(sort_keys.data)});
}

constexpr Kernel<IndexerParams> kKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, sm90_indexer, sm90_indexer_unsupported_reason},
    {"sm90_unaligned", Arch::kSm90, sm90_unaligned_indexer},
#endif
    {"cpu", Arch::kCpu, cpu_indexer},
    {"reference", Arch::kAny, reference_indexer},
};

void write_views(const DeviceCall& call, const IndexerPlanWriter& writer) {
  constexpr int64_t kRowCost = 16;
  call.for_each_index(writer.queries.rows, kRowCost, writer);
}

/// The same loop serves both devices.
constexpr Kernel<IndexerPlanWriter> kPlanKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, write_views},
#endif
    {"cpu", Arch::kCpu, write_views},
};

int64_t scale_stride(const Tensor& scale, CodeType type) { return scale.numel() == 1 ? 0 : scale_groups(type); }

IndexerKeys locate_keys(Inputs& inputs, const IndexerArguments& a, CodeType type) {
  const bool packed = a.cu_seqlens_k.has_value();
  const Tensor& k = packed ? inputs.keep(a.k) : inputs.keep_blocks(a.k);
  const Tensor& scale = packed ? inputs.keep(a.k_scale) : inputs.keep_blocks(a.k_scale);
  IndexerKeys keys{inputs.blocks(k.shape, a.block_table, a.cu_seqlens_k)};
  keys.codes = static_cast<const uint8_t*>(k.data);
  keys.key_bytes = k.shape[-1];
  keys.block_stride = k.strides[0];
  keys.scale = scale.data;
  keys.scale_dtype = kernel_dtype(scale);
  keys.scale_block_stride = scale.numel() == 1 ? 0 : scale.strides[0];
  keys.scale_key_stride = scale_stride(scale, type);
  return keys;
}

/// `keys` matters only without seq_lens.
void write_plan(const DeviceCall& call, const Tensor& q, const IndexerLengths& lengths, const IndexerKeys& keys,
                const Tensor& storage) {
  Inputs inputs(call);
  const IndexerPlanWriter writer{.queries = inputs.rows(q, lengths.cu_seqlens_q, lengths.q_lens),
                                 .seq_lens = inputs.integers(lengths.seq_lens),
                                 .keys = keys,
                                 .causal = lengths.causal,
                                 .compress_ratio = lengths.compress_ratio,
                                 .plan = static_cast<RowView*>(storage.data)};
  run_kernel(Check("indexer_plan"), kPlanKernels, call, writer);
}

}  // namespace

void indexer_topk(const Context& context, const IndexerArguments& arguments, const IndexerResult& out) {
  const IndexerArguments& a = arguments;
  const CodeType type = check_indexer_topk(a, out);
  if (out.indices.numel() == 0) return;
  const DeviceCall call(context, a.q.device);
  Inputs inputs(call);
  const IndexerKeys keys = locate_keys(inputs, a, type);
  const Tensor plan = a.plan ? a.plan->storage : call.scratch(DType::kUInt8, {indexer_plan_bytes(a.q.shape)});
  if (!a.plan) write_plan(call, a.q, a.lengths, keys, plan);
  const IndexerParams params{.type = type,
                             .rows = count_query_rows(a.q.shape),
                             .heads = a.q.shape[-2],
                             .sequences = count_sequences(a.q, a.lengths),
                             .q = static_cast<const uint8_t*>(inputs.keep(a.q).data),
                             .q_scale = inputs.keep(a.q_scale).data,
                             .q_scale_dtype = kernel_dtype(a.q_scale),
                             .q_scale_stride = scale_stride(a.q_scale, type),
                             .weights = inputs.keep(a.weights).data,
                             .weights_dtype = a.weights.dtype,
                             .keys = keys,
                             .plan = static_cast<const RowView*>(plan.data),
                             .given_candidates = inputs.integers(a.candidates),
                             .given_count = a.candidates ? a.candidates->shape[-1] : 0,
                             .candidate_size = a.candidate_size,
                             .index_offset = inputs.integers(a.index_offset),
                             .topk = a.topk,
                             .indices = static_cast<int32_t*>(out.indices.data),
                             .scores = out.scores ? static_cast<float*>(out.scores->data) : nullptr,
                             .num_candidates = a.num_candidates,
                             .candidates = out.candidates ? static_cast<int32_t*>(out.candidates->data) : nullptr};
  run_kernel(Check("indexer_topk"), kKernels, call, params);
}

int64_t indexer_plan_bytes(const Shape& q) {
  Check("indexer_plan_bytes").that(q.rank() >= 3, "q must be [T, H, 128] or [B, S, H, 128], got ", q);
  return count_query_rows(q) * int64_t{sizeof(RowView)};
}

IndexerPlan indexer_plan(const Context& context, const Tensor& q, const IndexerLengths& lengths,
                         const Tensor& storage) {
  check_indexer_plan(q, lengths, storage);
  write_plan(DeviceCall(context, q.device), q, lengths, {}, storage);
  return {storage, replace_last(q.shape, 1), count_sequences(q, lengths), lengths.causal, lengths.compress_ratio};
}

}  // namespace narrows
