// gated_quantize for a few long rows, which one SM each would take microseconds over. A cluster shares a row, and its
// CTAs exchange their amaxes through distributed shared memory.
#include <cooperative_groups.h>

#include "ops/fused_quantize/cuda/row.cuh"

namespace narrows {
namespace cuda {
namespace {

constexpr int kClusterSize = 4;
constexpr int kPerLane = 2;
/// A shorter row gains less than the exchange costs.
constexpr int64_t kMinColumns = 8192;

template <DType kFloat>
__global__ void __maxnreg__(40)
    gated_cluster_kernel(const __grid_constant__ GatedParams params, const __grid_constant__ CodeArgs args) {
  __shared__ uint32_t by_rank[kClusterSize];
  pdl_launch_dependents();
  const unsigned row = blockIdx.x / kClusterSize;
  if (row >= params.y.rows) return prefetch_weights(args.prefetch, blockIdx.x - params.y.rows * kClusterSize);
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();  // A CTA must have started before another writes to its shared memory.
  const RowSlice<kFloat, kPerLane> slice(params.y, row, cluster.block_rank() * blockDim.x + threadIdx.x);
  FloatVector<kFloat> y[kPerLane];
  compute(params, slice, y);
  quantize_row(args, slice, y, [&](uint32_t amax) {
    if (threadIdx.x < kClusterSize) *cluster.map_shared_rank(by_rank + cluster.block_rank(), threadIdx.x) = amax;
    cluster.sync();
    for (const uint32_t each : by_rank) amax = max(amax, each);
    return amax;
  });
}

}  // namespace
}  // namespace cuda

std::string_view gated_quantize_sm90_unsupported_reason(const DeviceCall& call,
                                                        const FusedQuantizeProblem<GatedParams>& problem) {
  const FloatResult& y = problem.params.y;
  if (y.columns < cuda::kMinColumns || y.rows * cuda::kClusterSize > call.gpu().sm_count) {
    return "it serves a K of at least 8192, and a row for every four SMs at most";
  }
  return fused_quantize_cuda_unsupported_reason(call, problem);
}

void gated_quantize_sm90(const DeviceCall& call, const FusedQuantizeProblem<GatedParams>& problem) {
  using namespace cuda;
  const FloatResult& y = problem.params.y;
  CodeArgs args = make_code_args(problem);
  args.prefetch.ctas = static_cast<int>(round_up(args.prefetch.ctas, kClusterSize));
  const int64_t threads = round_up(ceil_div(y.columns, kVector * kPerLane * kClusterSize), kWarpSize);
  const LaunchConfig config = {.blocks = y.rows * kClusterSize + args.prefetch.ctas,
                               .threads = static_cast<int>(threads),
                               .cluster_size = kClusterSize,
                               .max_shared_carveout = true};
  launch(y.dtype == DType::kBFloat16 ? gated_cluster_kernel<DType::kBFloat16> : gated_cluster_kernel<DType::kFloat16>,
         config, call.stream(), problem.params, args);
}

}  // namespace narrows
