// One CTA holds a row in registers from its load to its codes. The threads of a row depend only on its length, so a
// row has the same bits in any batch. CTAs past the last row prefetch the next GEMM's weights.
#include "ops/fused_quantize/cuda/row.cuh"

namespace narrows {
namespace cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxPerLane = 4;

/// Few registers let a CTA wait on an SM beside the previous GEMM.
template <class Params, DType kFloat, int kPerLane>
__global__ void __maxnreg__(24 + 8 * kPerLane)
    fused_quantize_kernel(const __grid_constant__ Params params, const __grid_constant__ CodeArgs args) {
  pdl_launch_dependents();
  if (blockIdx.x >= params.y.rows) return prefetch_weights(args.prefetch, blockIdx.x - params.y.rows);
  const RowSlice<kFloat, kPerLane> slice(params.y);
  FloatVector<kFloat> y[kPerLane];
  compute(params, slice, y);
  quantize_row(args, slice, y);
}

bool has_aligned_rows(const void* data, int64_t stride) { return is_aligned(data, 16) && stride % kVector == 0; }

bool has_aligned_inputs(const NormParams& params) {
  return has_aligned_rows(params.x, params.x_stride) && has_aligned_rows(params.residual, params.residual_stride) &&
         is_aligned(params.residual_out, 16) && is_aligned(params.y.data, 16) && is_aligned(params.weight, 16);
}

bool has_aligned_inputs(const GatedParams& params) { return has_aligned_rows(params.gate_up, params.stride); }

template <class Params, DType kFloat>
auto kernel_for(int per_lane) {
  return per_lane == 2 ? fused_quantize_kernel<Params, kFloat, 2> : fused_quantize_kernel<Params, kFloat, kMaxPerLane>;
}

}  // namespace
}  // namespace cuda

template <class Params>
std::string_view fused_quantize_cuda_unsupported_reason(const DeviceCall& /*call*/,
                                                        const FusedQuantizeProblem<Params>& problem) {
  using namespace cuda;
  const FloatResult& y = problem.params.y;
  if (y.dtype == DType::kFloat32) return "the input must be bfloat16 or float16";
  if (y.columns % kVector != 0 || y.columns > kMaxThreads * kMaxPerLane * kVector) {
    return "K must be a multiple of 8, and at most 32768";
  }
  const bool is_aligned_call = has_aligned_inputs(problem.params) && is_aligned(problem.out.values.data, kVector);
  return is_aligned_call ? "" : "the rows must be aligned to 16 bytes";
}

template <class Params>
void fused_quantize_cuda(const DeviceCall& call, const FusedQuantizeProblem<Params>& problem) {
  using namespace cuda;
  const FloatResult& y = problem.params.y;
  const CodeArgs args = make_code_args(problem);
  const int64_t vectors = y.columns / kVector;
  const int per_lane = vectors <= kMaxThreads ? 2 : kMaxPerLane;
  // With few rows the kernel shares SMs with the GEMMs, and so needs their carveout.
  const LaunchConfig config = {.blocks = y.rows + problem.prefetch.ctas,
                               .threads = static_cast<int>(round_up(ceil_div(vectors, per_lane), kWarpSize)),
                               .max_shared_carveout = y.rows <= 4 * call.gpu().sm_count,
                               .blocks_per_sm = 16};
  launch(y.dtype == DType::kBFloat16 ? kernel_for<Params, DType::kBFloat16>(per_lane)
                                     : kernel_for<Params, DType::kFloat16>(per_lane),
         config, call.stream(), problem.params, args);
}

template std::string_view fused_quantize_cuda_unsupported_reason(const DeviceCall&,
                                                                 const FusedQuantizeProblem<NormParams>&);
template std::string_view fused_quantize_cuda_unsupported_reason(const DeviceCall&,
                                                                 const FusedQuantizeProblem<GatedParams>&);
template void fused_quantize_cuda(const DeviceCall&, const FusedQuantizeProblem<NormParams>&);
template void fused_quantize_cuda(const DeviceCall&, const FusedQuantizeProblem<GatedParams>&);

}  // namespace narrows
