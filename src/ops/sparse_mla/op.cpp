#include "ops/sparse_mla/checks.h"
#include "ops/sparse_mla/cuda/plan.h"
#include "ops/sparse_mla/kernels.h"
#include "ops/sparse_mla/reference.h"
#include "runtime/inputs.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

void reference_sparse_mla(const DeviceCall& call, const SparseMlaParams& params) {
  const MlaProblem& problem = params.problem;
  const int64_t cost = (int64_t{problem.max_kv_tokens} + problem.max_compressed_tokens) * problem.dims;
  call.for_each_index(problem.rows * problem.heads * SparseMlaReference::kPerHead, cost, SparseMlaReference{params});
}

[[maybe_unused]] std::string describe_sm90(const DeviceCall& call, const SparseMlaParams& params) {
  const mla::SplitKvPlan plan = mla::choose_plan(params, call.gpu());
  return concat("sm90 heads=", plan.block_heads, " splits=", plan.splits_per_pass.value(), " passes=", plan.passes,
                plan.crossover ? " crossover" : "");
}

constexpr Kernel<SparseMlaParams> kKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, sm90_sparse_mla, nullptr, describe_sm90},
#endif
    {"cpu", Arch::kCpu, cpu_sparse_mla},
    {"reference", Arch::kAny, reference_sparse_mla},
};

void write_masks(const DeviceCall& call, const MlaMaskWriter& writer) {
  constexpr int64_t kRowCost = 16;
  call.for_each_index(writer.queries.rows, kRowCost, writer);
}

/// The same loop serves both devices.
constexpr Kernel<MlaMaskWriter> kPlanKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, write_masks},
#endif
    {"cpu", Arch::kCpu, write_masks},
};

int64_t window_side(int64_t reach) { return smaller(reach, kMaxKeys); }

int64_t window_width(const SparseMlaOptions& options) {
  if (options.window_left < 0 || options.window_right < 0) return kMaxKeys;
  return smaller(window_side(options.window_left) + window_side(options.window_right) + 1, kMaxKeys);
}

MlaProblem describe_problem(const SparseMlaArguments& a) {
  const std::optional<int64_t> sequences = sequences_of(a.q, a.lengths);
  const SparseMlaSources sources = sources_of(a);
  const int64_t compressed_tokens = sources.has_compressed_kv ? sources.compressed_topk.value_or(kMaxKeys) : 0;
  return {.rows = count_query_rows(a.q.shape),
          .sequences = sequences.value_or(1),
          .heads = static_cast<int32_t>(a.q.shape[-2]),
          .dims = static_cast<int32_t>(a.q.shape[-1]),
          .slot_mode = !sequences,
          .batch_invariant = a.options.batch_invariant,
          .max_kv_tokens = static_cast<int32_t>(sources.topk.value_or(window_width(a.options))),
          .max_compressed_tokens = static_cast<int32_t>(compressed_tokens)};
}

KeyBlocks slot_blocks(const Shape& cache) {
  const int64_t page = cache.rank() == 3 ? cache[1] : 1;
  return {.blocks = cache[0],
          .block_keys = page,
          .paged = true,
          .page_size = FastDivmod(static_cast<int>(page)),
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

/// For a call with sequences. `kv` matters only without seq_lens.
void write_plan(const DeviceCall& call, const Tensor& q, const SparseMlaLengths& lengths,
                const SparseMlaOptions& options, const KeyBlocks& kv, const Tensor& storage) {
  Inputs inputs(call);
  const MlaMaskWriter writer{.queries = inputs.rows(q, lengths.cu_seqlens_q, lengths.q_lens),
                             .seq_lens = inputs.integers(lengths.seq_lens),
                             .kv = kv,
                             .window_left = window_side(options.window_left),
                             .window_right = window_side(options.window_right),
                             .compressed_seq_lens = inputs.integers(lengths.compressed_seq_lens),
                             .compress_ratio = options.compress_ratio,
                             .compressed_causal = options.compressed_causal,
                             .masks = static_cast<MlaRowMask*>(storage.data)};
  run_kernel(Check("sparse_mla_plan"), kPlanKernels, call, writer);
}

Tensor aligned_queries(const DeviceCall& call, const Tensor& q) {
  if (is_aligned(q.data, kMlaAlignment)) return call.contiguous(q);
  Tensor aligned = call.scratch(q.dtype, q.shape);
  call.copy(q, aligned);
  return aligned;
}

}  // namespace

void with_sparse_mla_params(const Context& context, const SparseMlaArguments& arguments, const SparseMlaResult& result,
                            void (*run)(const DeviceCall& call, const SparseMlaParams& params)) {
  const SparseMlaArguments& a = arguments;
  check_sparse_mla(a, result);
  if (result.lse.numel() == 0) return;
  const DeviceCall call(context, a.q.device);
  Inputs inputs(call);
  const MlaProblem problem = describe_problem(a);
  const Tensor q = aligned_queries(call, a.q);
  const MlaSource kv = locate_source(inputs, kv_arguments(a), problem.slot_mode);
  Tensor plan = a.plan ? a.plan->storage : Tensor{};
  if (!a.plan && !problem.slot_mode) {
    plan = call.scratch(DType::kUInt8, {sparse_mla_plan_bytes(q.shape)});
    write_plan(call, q, a.lengths, a.options, kv, plan);
  }
  const SparseMlaParams params{
      .problem = problem,
      .dtype = q.dtype,
      .q = static_cast<const uint16_t*>(q.data),
      .softmax_scale = a.softmax_scale,
      .sinks = a.sinks ? static_cast<const float*>(inputs.keep(*a.sinks).data) : nullptr,
      .kv = kv,
      .compressed = a.compressed_kv ? locate_source(inputs, compressed_arguments(a), problem.slot_mode) : MlaSource{},
      .masks = static_cast<const MlaRowMask*>(plan.data),
      .out = static_cast<uint16_t*>(result.out.data),
      .lse = static_cast<float*>(result.lse.data)};
  run(call, params);
}

void sparse_mla(const Context& context, const SparseMlaArguments& arguments, const SparseMlaResult& result) {
  with_sparse_mla_params(context, arguments, result, [](const DeviceCall& call, const SparseMlaParams& params) {
    run_kernel(Check("sparse_mla"), kKernels, call, params);
  });
}

int64_t sparse_mla_plan_bytes(const Shape& q) {
  Check("sparse_mla_plan_bytes").that(q.rank() >= 3, "q must be [T, H, D] or [B, S, H, D], got ", q);
  return count_query_rows(q) * int64_t{sizeof(MlaRowMask)};
}

SparseMlaPlan sparse_mla_plan(const Context& context, const Tensor& q, const SparseMlaLengths& lengths,
                              const SparseMlaOptions& options, const SparseMlaSources& sources, const Tensor& storage) {
  check_sparse_mla_plan(q, lengths, options, sources, storage);
  const std::optional<int64_t> sequences = sequences_of(q, lengths);
  if (sequences) write_plan(DeviceCall(context, q.device), q, lengths, options, {}, storage);
  return {storage, q.shape, sequences, options, sources};
}

}  // namespace narrows
