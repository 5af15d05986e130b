#include "core/check.h"
#include "core/views.h"
#include "formats/scale_dtype.h"
#include "ops/indexer/checks.h"
#include "ops/indexer/cuda/chunk.h"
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

#if NARROWS_WITH_SM80
std::string_view fp8_unsupported_reason(const DeviceCall& call, const IndexerParams& params) {
  return params.type == CodeType::kFp8 ? indexer::misalignment(call, params) : "the format must be FP8";
}
#endif

constexpr Kernel<IndexerParams> kKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, sm90_indexer, indexer::misalignment},
    {"sm90_unaligned", Arch::kSm90, sm90_unaligned_indexer},
#endif
#if NARROWS_WITH_SM80
    {"sm80", Arch::kSm80, sm80_indexer, indexer::misalignment},
    {"sm80_fp8", Arch::kSm80, sm80_fp8_indexer, fp8_unsupported_reason},
    {"sm80_unaligned", Arch::kSm80, sm80_unaligned_indexer},
#endif
    {"cpu", Arch::kCpu, cpu_indexer},
    {"reference", Arch::kAny, reference_indexer},
};

/// Only Ada and Blackwell's RTX cards have FP8 mma.sync. Others emulate it, more slowly than "sm80" widens the codes.
std::string_view preferred_kernel(const DeviceCall& call, const IndexerParams& params) {
  const int capability = call.gpu().compute_capability;
  const bool is_native = capability == 89 || capability >= 120;
  return is_native && params.type == CodeType::kFp8 && indexer::misalignment(call, params).empty() ? "sm80_fp8" : "";
}

void write_views(const DeviceCall& call, const IndexerPlanWriter& writer) {
  constexpr int64_t kRowCost = 16;
  call.for_each_index(writer.lengths.queries.rows, kRowCost, writer);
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

RowLengths locate_lengths(Inputs& inputs, const Tensor& q, const IndexerLengths& lengths, int64_t capacity) {
  const SequenceRows queries = inputs.rows(q, lengths.cu_seqlens_q, lengths.q_lens);
  const auto average = larger<int64_t>(queries.rows / larger<int64_t>(queries.sequences, 1), 1);
  return {.queries = queries,
          .rows_per_sequence = FastDivmod(static_cast<int>(average)),
          .seq_lens = inputs.integers(lengths.seq_lens),
          .causal = lengths.causal,
          .compress_ratio = FastDivmod(static_cast<int>(lengths.compress_ratio)),
          .capacity = static_cast<int>(capacity)};
}

int64_t stride_of_rows(const Tensor& out) { return row_stride(out).value_or(0); }

}  // namespace

void indexer_topk(const Context& context, const IndexerArguments& arguments, const IndexerResult& out) {
  const IndexerArguments& a = arguments;
  const CodeType type = check_indexer_topk(a, out);
  if (out.indices.numel() == 0) return;
  const DeviceCall call(context, a.q.device);
  Inputs inputs(call);
  const IndexerKeys keys = locate_keys(inputs, a, type);
  const int64_t capacity = a.cu_seqlens_k ? 0 : keys.capacity(0);
  // The call's own lengths win, so that a plan from another step cannot give a wrong result.
  const void* plan = a.plan && !a.lengths.seq_lens ? a.plan->storage.data : nullptr;
  const IndexerParams params{.type = type,
                             .rows = count_query_rows(a.q.shape),
                             .heads = a.q.shape[-2],
                             .q = static_cast<const uint8_t*>(inputs.keep(a.q).data),
                             .q_scale = inputs.keep(a.q_scale).data,
                             .q_scale_dtype = has_q_scale(a) ? kernel_dtype(a.q_scale) : DType::kFloat32,
                             .q_scale_stride = scale_stride(a.q_scale, type),
                             .weights = inputs.keep(a.weights).data,
                             .weights_dtype = a.weights.dtype,
                             .keys = keys,
                             .lengths = locate_lengths(inputs, a.q, a.lengths, capacity),
                             .plan = static_cast<const RowView*>(plan),
                             .given_candidates = inputs.integers(a.candidates),
                             .given_count = a.candidates ? a.candidates->shape[-1] : 0,
                             .candidate_size = a.candidate_size,
                             .index_offset = inputs.integers(a.index_offset),
                             .topk = a.topk,
                             .indices = static_cast<int32_t*>(out.indices.data),
                             .indices_stride = stride_of_rows(out.indices),
                             .scores = out.scores ? static_cast<float*>(out.scores->data) : nullptr,
                             .num_candidates = a.num_candidates,
                             .candidates = out.candidates ? static_cast<int32_t*>(out.candidates->data) : nullptr,
                             .candidates_stride = out.candidates ? stride_of_rows(*out.candidates) : 0,
                             .batch_invariant = a.batch_invariant};
  run_kernel(Check("indexer_topk"), kKernels, call, params, preferred_kernel(call, params));
}

int64_t indexer_scratch_bytes(int64_t rows, int64_t keys) {
  check_indexer_scratch(rows, keys);
  return indexer::max_scratch_bytes(rows, keys);
}

int64_t indexer_plan_bytes(const Shape& q) {
  Check("indexer_plan_bytes").that(q.rank() >= 3, "q must be [T, H, 128] or [B, S, H, 128], got ", q);
  return count_query_rows(q) * int64_t{sizeof(RowView)};
}

IndexerPlan indexer_plan(const Context& context, const Tensor& q, const IndexerLengths& lengths,
                         const Tensor& storage) {
  check_indexer_plan(q, lengths, storage);
  const DeviceCall call(context, q.device);
  Inputs inputs(call);
  run_kernel(Check("indexer_plan"), kPlanKernels, call,
             IndexerPlanWriter{locate_lengths(inputs, q, lengths, kMaxKeys), {}, static_cast<RowView*>(storage.data)});
  return {storage, replace_last(q.shape, 1), count_sequences(q, lengths), lengths.causal, lengths.compress_ratio};
}

}  // namespace narrows
