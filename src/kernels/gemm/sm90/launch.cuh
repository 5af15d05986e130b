// Builds the tensor maps of a dense GEMM, and launches the planned instantiation.
#pragma once

#include "cuda/sm90/tma.cuh"
#include "kernels/gemm/sm90/kernel.cuh"
#include "kernels/gemm/sm90/launch.h"

namespace narrows::gemm::sm90 {

inline OperandMaps make_operand_maps(const cuda::MatrixInMemory& matrix, int box_rows) {
  OperandMaps maps = {cuda::make_tensor_map(matrix, static_cast<int>(smaller<int64_t>(box_rows, matrix.rows))), {}};
  const int rest = static_cast<int>(matrix.rows % box_rows);
  if (matrix.rows > box_rows && rest > 0) maps.last_box = cuda::make_tensor_map(matrix, rest);
  return maps;
}

inline cuda::MatrixInMemory token_bytes(const GemmParams& params) {
  return {params.a, 1, params.m, params.k * params.a_bytes(), params.a_stride};
}

template <WeightFormat kFormat>
void launch(const DeviceCall& call, const GemmParams& params, const Plan& plan) {
  const KernelConfig config = configure(plan.kernel);
  Arguments arguments{.weights = {}, .tokens = {}, .out = {}, .params = params, .plan = plan};
  const int b_box_rows = config.block_n / plan.scheduler.multicast;
  if (!config.traits.converts_weights) {
    arguments.weights = make_operand_maps({params.b.codes, 1, params.n, params.k, params.b.row_bytes},
                                          config.swap_ab ? kBlockM : b_box_rows);
  }
  arguments.tokens = make_operand_maps(token_bytes(params), config.swap_ab ? b_box_rows : kBlockM);
  if (plan.shared.staging_chunks > 0) {
    const cuda::MatrixInMemory out = {params.out, 2, params.m, params.n, 2 * params.n};
    const int store_n = chunks_per_store(config) * kChunkN;
    arguments.out =
        config.swap_ab ? cuda::make_tensor_map(out, store_n) : cuda::make_tensor_map(out, kWarpgroupM, 2 * store_n);
  }
  const Tensor workspace = allocate_stream_k(call, plan.scheduler, kConsumerWarps, arguments.stream_k);
  launch_planned<kFormat, false>(call, arguments);
}

}  // namespace narrows::gemm::sm90
