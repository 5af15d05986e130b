// Quantizes many tokens, in a kernel of its own after the sort.
#include "ops/moe/experts/cuda/quantize_rows.cuh"

namespace narrows::moe {
namespace {

struct ScatterParams {
  MoeParams params;
  const int32_t* row_of_pair;
  FloatRows x;
  CodeRows to;
  RowBatches batches;
};

/// The sort launches it only after its own pdl_wait, so the tokens and their ids are there from the start.
template <DType kType>
__global__ void __launch_bounds__(kMaxRowLanes, 3) scatter_kernel(const __grid_constant__ ScatterParams work) {
  constexpr int kBytes = cuda::FloatVector<kType>::kBytes;
  cuda::pdl_launch_dependents();
  RowQuantizer quantizer(work.to, work.batches.lane_shift);
  const int top_k = static_cast<int>(work.params.top_k);
  const int lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
  const int first = work.batches.first();
  const int pairs = min(work.batches.rows, static_cast<int>(work.params.tokens) - first) * top_k;
  uint32_t left = 0;
#pragma unroll 2
  for (int i = lane; i < pairs; i += cuda::kWarpSize) {
    if (work.params.expert(first * top_k + i) >= 0) left |= 1U << i / top_k;
  }
  left = __reduce_or_sync(cuda::kFullMask, left);
  const auto prefetch_next = [&] {
    if (left == 0) return;
    quantizer.prefetch(static_cast<const char*>(work.x.data) + (first + __ffs(left) - 1) * work.x.stride * kBytes,
                       work.x.size * kBytes);
  };
  if (work.row_of_pair != nullptr) {
    prefetch_next();
    cuda::pdl_wait();
  }
#pragma unroll 1
  while (left != 0) {
    const int token = first + __ffs(left) - 1;
    left &= left - 1;
    prefetch_next();
    int own_row = lane == 0 ? token : -1;
    if (work.row_of_pair != nullptr && lane < top_k) own_row = __ldcg(work.row_of_pair + token * top_k + lane);
    const auto for_each_row = [&](auto store) {
#pragma unroll 1
      for (uint32_t rows = __ballot_sync(cuda::kFullMask, own_row >= 0); rows != 0; rows &= rows - 1) {
        store(__shfl_sync(cuda::kFullMask, own_row, __ffs(rows) - 1));
      }
    };
    quantizer.quantize_to_each<kType>(
        for_each_row, [&](int pass) { return quantizer.load<kType, true>(work.x, token * work.x.stride, pass, true); });
  }
  // The next kernel waits only for this one. One CTA's wait keeps it from ending before the sort.
  if (blockIdx.x == 0) cuda::pdl_wait();
}

}  // namespace

void scatter_tokens(const DeviceCall& call, const MoeParams& params, const int32_t* row_of_pair, const FloatRows& x,
                    const CodeRows& to) {
  const RowBatches batches(params.tokens, to.columns, call.gpu());
  cuda::launch(params.dtype == DType::kBFloat16 ? scatter_kernel<DType::kBFloat16> : scatter_kernel<DType::kFloat16>,
               {.blocks = batches.ctas, .threads = batches.threads, .blocks_per_sm = 16}, call.stream(),
               ScatterParams{params, row_of_pair, x, to, batches});
}

}  // namespace narrows::moe
