#include <cfloat>

#include "narrows/compressor.h"
#include "ops/compressor/reference.h"
#include "runtime/inputs.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

/// With this bound, the sum of two row indices or of two ratios fits an int.
constexpr int64_t kMaxCount = (int64_t{1} << 30) - 1;

void check_state(const SequenceCheck& check, const CompressKvArguments& call, int64_t requests) {
  const Tensor& state = *call.state;
  const int64_t width = 2 * call.kv.shape[1];
  check.dtype("state", state, {DType::kFloat32});
  check.that(state.rank() == 3, "state must be [blocks, S, ", width, "], got ", state.shape);
  check.placed("state", state, {state.shape[0], state.shape[1], width});
  check.that(state.numel() == 0 || has_dense_blocks(state), "state must have contiguous blocks, got strides ",
             state.strides);
  const int64_t table_width = check.integer_rows("block_table", *call.block_table, {requests});
  check.range("the block size of state", state.shape[1], 1, kMaxCount);
  check.range("the width of block_table", table_width, 1, kMaxCount);
  const int64_t members = call.overlap ? 2 * call.ratio : call.ratio;
  check.that(table_width * state.shape[1] >= members, "state and block_table must hold at least ", members,
             " tokens of a request, got ", table_width, " blocks of ", state.shape[1]);
}

void check_pooling(const SequenceCheck& check, const CompressKvArguments& call, int64_t requests) {
  const bool gated = call.ratio > 1;
  const auto check_presence = [&](std::string_view name, const std::optional<Tensor>& tensor) {
    check.that(tensor.has_value() == gated, name, gated ? " must be given" : " must not be given", " with ratio ",
               call.ratio);
  };
  check_presence("gate", call.gate);
  check_presence("state", call.state);
  check_presence("block_table", call.block_table);
  if (!gated) return check_presence("position_bias", call.position_bias);
  check.dtype("gate", *call.gate, {call.kv.dtype});
  check.placed("gate", *call.gate, call.kv.shape);
  check_state(check, call, requests);
  if (call.position_bias) {
    check.dtype("position_bias", *call.position_bias, {DType::kFloat32});
    check.placed("position_bias", *call.position_bias, {call.ratio, call.kv.shape[1]});
  }
}

void check_call(const SequenceCheck& check, const CompressKvArguments& call, const CompressedKv& result) {
  check.range("ratio", call.ratio, 1, kMaxCount);
  check.that(!call.overlap || call.ratio > 1, "overlap needs a ratio above 1, got 1");
  check.that(call.eps >= 0 && call.eps <= FLT_MAX, "eps must be finite and not negative, got ", call.eps);
  check.floating("norm_weight", call.norm_weight);
  check.that(call.norm_weight.rank() == 1 && call.norm_weight.numel() > 0, "norm_weight must be [D] with D > 0, got ",
             call.norm_weight.shape);
  check.device("norm_weight", call.norm_weight, call.kv.device);
  const int64_t columns = call.norm_weight.shape[0];
  const int64_t width = call.overlap ? 2 * columns : columns;
  check.floating("kv", call.kv);
  check.that(call.kv.rank() == 2 && call.kv.shape[1] == width, "kv must be [T, ", width, "] for this norm_weight ",
             call.overlap ? "with" : "without", " overlap, got ", call.kv.shape);
  const int64_t tokens = call.kv.shape[0];
  check.range("the rows of kv", tokens, 0, kMaxCount);
  const int64_t requests = check.integer_rows("cu_seqlens_q", call.cu_seqlens_q, {}) - 1;
  check.range("the length of cu_seqlens_q", requests + 1, 1, kMaxCount);
  check.integers("start_positions", call.start_positions, {requests});
  check_pooling(check, call, requests);

  const int64_t rows = smaller(tokens, tokens / call.ratio + requests);
  check.output("latent", result.latent, call.norm_weight.dtype, {rows, columns});
  check.output("positions", result.positions, DType::kInt32, {rows});
  check.output("token_index", result.token_index, DType::kInt32, {rows});
}

CompressorParams make_params(Inputs& inputs, const CompressKvArguments& call, const CompressedKv& result) {
  CompressorParams params;
  params.tokens = {.rows = call.kv.shape[0],
                   .sequences = call.start_positions.shape[0],
                   .starts = static_cast<const int32_t*>(inputs.keep(call.cu_seqlens_q).data)};
  params.start_positions = static_cast<const int32_t*>(inputs.keep(call.start_positions).data);
  const Tensor& kv = inputs.keep_blocks(call.kv);
  params.kv = {kv.data, kv.dtype};
  params.kv_stride = kv.strides[0];
  if (call.gate) {
    const Tensor& gate = inputs.keep_blocks(*call.gate);
    params.gate = {gate.data, gate.dtype};
    params.gate_stride = gate.strides[0];
    params.state = {.data = static_cast<float*>(call.state->data),
                    .blocks = call.state->shape[0],
                    .block_stride = call.state->strides[0],
                    .row_stride = call.state->shape[2],
                    .block_rows = FastDivmod(static_cast<int>(call.state->shape[1])),
                    .table = inputs.integers(call.block_table),
                    .table_width = FastDivmod(static_cast<int>(call.block_table->shape[1]))};
  }
  if (call.position_bias) params.position_bias = static_cast<const float*>(inputs.keep(*call.position_bias).data);
  params.ratio = FastDivmod(static_cast<int>(call.ratio));
  params.overlap = call.overlap;
  params.columns = call.norm_weight.shape[0];
  params.norm.weight = {inputs.keep(call.norm_weight).data, call.norm_weight.dtype};
  params.norm.eps = static_cast<float>(call.eps);
  params.result_rows = result.latent.shape[0];
  params.latent = result.latent.data;
  params.positions = static_cast<int32_t*>(result.positions.data);
  params.token_index = static_cast<int32_t*>(result.token_index.data);
  return params;
}

bool has_aligned_rows(const CompressorParams& params) {
  const auto aligned = [](Floats floats, int64_t stride = 0) {
    return is_aligned(floats.data, 16) && stride * float_bytes(floats.dtype) % 16 == 0;
  };
  return aligned(params.kv, params.kv_stride) && aligned(params.gate, params.gate_stride) &&
         aligned({params.state.data}, params.state.block_stride) && aligned({params.position_bias}) &&
         aligned(params.norm.weight) && aligned({params.latent});
}

std::string_view vector_unsupported_reason(const DeviceCall& call, const CompressorParams& params) {
  if (params.columns % kFragmentColumns != 0 || params.columns > kMaxCompressorColumns) {
    return "D must be a multiple of 16, and at most 4096";
  }
  if (!call.on_gpu()) return "";
  if (params.members() > kMaxGpuMembers) return "a softmax may span at most 256 tokens";
  return has_aligned_rows(params) ? "" : "all rows must be aligned to 16 bytes";
}

void run_cpu(const DeviceCall& call, const CompressorParams& params) {
  cpu::with_current_isa([&](auto isa) { compress_kv_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_reference(const DeviceCall& call, const CompressorParams& params) {
  call.for_each_index(params.result_rows, params.members() * params.columns, ReferencePool{params});
  call.for_each_index(params.max_stored(), params.width(), ReferenceStore{params});
}

constexpr Kernel<CompressorParams> kKernels[] = {
#if NARROWS_WITH_SM90
    {"sm90", Arch::kSm90, compress_kv_sm90, vector_unsupported_reason},
#endif
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, compress_kv_cuda, vector_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_cpu, vector_unsupported_reason},
    {"reference", Arch::kAny, run_reference},
};

}  // namespace

void compress_kv(const Context& context, const CompressKvArguments& arguments, const CompressedKv& result) {
  const SequenceCheck check("compress_kv", arguments.kv.device);
  check_call(check, arguments, result);
  const DeviceCall call(context, arguments.kv.device);
  if (result.latent.numel() == 0) return;
  Inputs inputs(call);
  run_kernel(check, kKernels, call, make_params(inputs, arguments, result));
}

}  // namespace narrows
