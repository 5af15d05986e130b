#include "formats/scale_dtype.h"
#include "kernels/residual/checks.h"
#include "narrows/engram.h"
#include "ops/engram/reference.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

Ids ids_of(const Tensor& tensor) { return {tensor.data, tensor.dtype == DType::kInt64}; }

void check_hash(const SequenceCheck& check, const EngramHashArguments& arguments, const Tensor& out) {
  constexpr int64_t kMaxBuckets = 1 << 20;
  const auto& [ids, cu_seqlens_q, multipliers, bucket_sizes, history, pad_id] = arguments;
  check.dtype("token_ids", ids, {DType::kInt32, DType::kInt64});
  check.that(ids.rank() == 1, "token_ids must be [T], got ", ids.shape);
  const int64_t requests = check.integer_rows("cu_seqlens_q", cu_seqlens_q, {}) - 1;
  check.that(requests >= 0, "cu_seqlens_q must have B + 1 entries, got none");
  check.dtype("multipliers", multipliers, {DType::kInt64});
  check.that(multipliers.rank() == 2, "multipliers must be [L, N], got ", multipliers.shape);
  check.device("multipliers", multipliers, ids.device);
  const int64_t layers = multipliers.shape[0];
  const int64_t max_ngram = multipliers.shape[1];
  check.range("the last axis of multipliers", max_ngram, 2, HashParams::kMaxNgram);
  const int64_t heads = check.integer_rows("bucket_sizes", bucket_sizes, {layers, max_ngram - 1});
  check.range("the number of bucket_sizes", bucket_sizes.numel(), 0, kMaxBuckets);
  if (history) {
    check.dtype("history", *history, {ids.dtype});
    check.placed("history", *history, {requests, max_ngram - 1});
  }
  check.that(pad_id >= 0, "pad_id must not be negative, got ", pad_id);
  check.output("out", out, DType::kInt32, {ids.shape[0], layers, (max_ngram - 1) * heads});
}

void check_lookup(const SequenceCheck& check, const Tensor& ids, const EngramTable& parts, const Tensor& out) {
  const auto& [table, scales] = parts;
  check.dtype("ids", ids, {DType::kInt32, DType::kInt64});
  check.dtype("table", table, {DType::kInt8, DType::kFloat8E4M3, DType::kBFloat16});
  check.that(table.rank() == 2 && table.shape[1] % LookupParams::kGroup == 0,
             "table must be [R, D] with D a multiple of 32, got ", table.shape);
  check.that(scales.has_value() == (table.dtype != DType::kBFloat16), "scales must be ", scales ? "left out" : "given",
             " for a table of ", table.dtype);
  if (scales) {
    check.dtype("scales", *scales, {DType::kFloat32, DType::kUInt8, DType::kFloat8E8M0});
    check.shape("scales", *scales, {table.shape[0], table.shape[1] / LookupParams::kGroup});
  }
  check.output("out", out, DType::kBFloat16, replace_last(ids.shape, 0, {table.shape[1]}));
}

/// Addresses a matrix from the call's device, without copying it.
TableView view_in_place(const Check& check, const DeviceCall& call, std::string_view name, const Tensor& matrix) {
  TableView view{matrix.data, kernel_dtype(matrix), matrix.strides[0], matrix.strides[1]};
  if (!call.on_gpu() || matrix.device.is_cuda()) {
    check.device(name, matrix, call.device());
  } else if constexpr (kBuiltWithCuda) {
    if (matrix.numel() == 0) return view;
    const int64_t last = view.index(matrix.shape[0] - 1, matrix.shape[1] - 1) * size_of(matrix.dtype);
    view.data = pinned_address(matrix.data);
    check.that(view.data != nullptr && pinned_address(static_cast<const uint8_t*>(matrix.data) + last) != nullptr, name,
               " must be on ", call.device(), " or in pinned host memory, got host memory that is not pinned");
  }
  return view;
}

/// The CPU has no other kernel: the time goes into 64-bit remainders, which no SIMD instruction computes.
void run_hash_reference(const DeviceCall& call, const HashParams& params) {
  call.for_each_index(params.requests.rows, int64_t{params.layers} * params.columns(), ReferenceHash{params});
}

constexpr Kernel<HashParams> kHashKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, engram_hash_cuda, engram_hash_cuda_unsupported_reason},
#endif
    {"reference", Arch::kAny, run_hash_reference},
};

std::string_view lookup_cpu_unsupported_reason(const DeviceCall& /*call*/, const LookupParams& params) {
  return params.table.column_stride == 1 ? "" : "the table's rows must be contiguous";
}

void run_lookup_cpu(const DeviceCall& call, const LookupParams& params) {
  cpu::with_current_isa([&](auto isa) { engram_lookup_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_lookup_reference(const DeviceCall& call, const LookupParams& params) {
  call.for_each_index(params.count * params.width, 1, ReferenceLookup{params});
}

constexpr Kernel<LookupParams> kLookupKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, engram_lookup_cuda, engram_lookup_cuda_unsupported_reason},
    {"cuda_sorted", Arch::kCuda, engram_lookup_sorted_cuda, engram_lookup_sorted_cuda_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_lookup_cpu, lookup_cpu_unsupported_reason},
    {"reference", Arch::kAny, run_lookup_reference},
};

void run_gate_cpu(const DeviceCall& call, const GateParams& params) {
  cpu::with_current_isa([&](auto isa) { engram_gate_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_gate_reference(const DeviceCall& call, const GateParams& params) {
  call.for_each_index(params.shape.tokens * params.shape.streams, params.shape.width, ReferenceGate{params});
}

constexpr Kernel<GateParams> kGateKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, engram_gate_cuda, engram_gate_cuda_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_gate_cpu},
    {"reference", Arch::kAny, run_gate_reference},
};

}  // namespace

void engram_hash(const Context& context, const EngramHashArguments& arguments, const Tensor& out) {
  const SequenceCheck check("engram_hash", arguments.token_ids.device);
  check_hash(check, arguments, out);
  const DeviceCall call(context, out.device);
  if (out.numel() == 0) return;
  Inputs inputs(call);
  const HashParams params{
      .requests = {out.shape[0], arguments.cu_seqlens_q.shape[0] - 1, inputs.integers(arguments.cu_seqlens_q)},
      .token_ids = ids_of(inputs.keep(arguments.token_ids)),
      .history = arguments.history ? ids_of(inputs.keep(*arguments.history)) : Ids{},
      .multipliers = static_cast<const int64_t*>(inputs.keep(arguments.multipliers).data),
      .bucket_sizes = static_cast<const int32_t*>(inputs.keep(arguments.bucket_sizes).data),
      .pad_id = arguments.pad_id,
      .layers = static_cast<int>(out.shape[1]),
      .max_ngram = static_cast<int>(arguments.multipliers.shape[1]),
      .heads = static_cast<int>(arguments.bucket_sizes.shape[2]),
      .out = static_cast<int32_t*>(out.data)};
  run_kernel(check, kHashKernels, call, params);
}

void engram_lookup(const Context& context, const Tensor& ids, const EngramTable& table, const Tensor& out) {
  const SequenceCheck check("engram_lookup", ids.device);
  check_lookup(check, ids, table, out);
  const DeviceCall call(context, ids.device);
  const TableView codes = view_in_place(check, call, "table", table.table);
  const TableView scales = table.scales ? view_in_place(check, call, "scales", *table.scales) : TableView{};
  if (out.numel() == 0) return;
  const Tensor runs = call.dense_rows(ids.rank() == 0 ? reshape(ids, {1}) : ids);
  const LookupParams params{.ids = ids_of(runs),
                            .count = runs.numel(),
                            .run = runs.shape[-1],
                            .run_stride = *row_stride(runs),
                            .table = codes,
                            .scales = scales,
                            .rows = table.table.shape[0],
                            .width = table.table.shape[1],
                            .out = static_cast<uint16_t*>(out.data)};
  bool sorts = false;
  if constexpr (kBuiltWithCuda) {
    sorts = call.on_gpu() && !table.table.device.is_cuda() &&
            engram_lookup_sorted_cuda_unsupported_reason(call, params).empty();
  }
  run_kernel(check, kLookupKernels, call, params, sorts ? "cuda_sorted" : "");
}

void engram_gate(const Context& context, const EngramGateArguments& arguments, const Tensor& out) {
  const Tensor& residual = arguments.residual;
  const ResidualCheck check("engram_gate", residual);
  const ResidualShape shape = check.residual_shape();
  check.input("key", arguments.key, shape.dtype, residual.shape);
  check.input("value", arguments.value, shape.dtype, {shape.tokens, shape.width});
  check.input("weight", arguments.weight, DType::kFloat32, {shape.streams, shape.width});
  if (arguments.token_mask) check.input("token_mask", *arguments.token_mask, DType::kUInt8, {shape.tokens});
  const float eps = check.epsilon("eps", arguments.eps);
  check.output("out", out, shape.dtype, residual.shape);

  const DeviceCall call(context, residual.device);
  if (shape.tokens == 0) return;
  ResidualInputs inputs(call);
  const GateParams params{
      .shape = shape,
      .residual = inputs.aligned_rows(residual),
      .key = inputs.aligned_rows(arguments.key),
      .value = inputs.aligned_rows(arguments.value),
      .weight = inputs.aligned_rows(arguments.weight),
      .mask = arguments.token_mask ? static_cast<const uint8_t*>(inputs.keep(*arguments.token_mask).data) : nullptr,
      .eps = eps,
      .out = residual_view(out)};
  run_kernel(check, kGateKernels, call, params);
}

}  // namespace narrows
