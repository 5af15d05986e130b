// Builds the tensor maps of a grouped GEMM, and launches the planned instantiation.
#pragma once

#include "cuda/sm90/tma.cuh"
#include "kernels/gemm/sm90/grouped/plan.h"
#include "kernels/gemm/sm90/grouped/producer.cuh"
#include "kernels/gemm/sm90/launch.cuh"

namespace narrows::gemm::sm90 {

/// A map with five axes, the last of which is the expert. If `interleaved`, a box alternates between eight gate rows
/// and their eight up rows, which puts each pair into one thread's accumulators.
inline CUtensorMap make_weight_map(const GroupedGemmParams& params, bool interleaved) {
  const GemmParams& gemm = params.gemm;
  const int64_t stride = gemm.b.row_bytes;
  const cuda::MatrixInMemory rows = {gemm.b.codes, 1, interleaved ? 8 : gemm.n, gemm.k, stride};
  const cuda::OuterAxis experts = {params.experts, params.expert_bytes};
  if (!interleaved)
    return cuda::make_tensor_map(rows, kBlockM, cuda::kSwizzleBytes, {{1, stride}, {1, stride}, experts});
  return cuda::make_tensor_map(rows, 8, cuda::kSwizzleBytes,
                               {{2, gemm.n / 2 * stride, 2}, {gemm.n / 16, 8 * stride, kBlockM / 16}, experts});
}

/// A store must not overwrite the next expert's rows, so the map clips it. Index t of the outer axis is a sliding
/// window of the output rows that end just before row t. A tile stores into the window that ends with its last token,
/// and TMA drops the part of the box that falls outside it.
inline CUtensorMap make_output_map(const GemmParams& params, const Plan& plan, bool gated) {
  const bool swap_ab = plan.kernel.swap_ab;
  const int window = swap_ab ? plan.scheduler.tile_tokens : kWarpgroupM;
  const int64_t columns = gated ? params.n / 2 : params.n;
  const auto* first = bits_as<const void*>(reinterpret_cast<uintptr_t>(params.out) - window * 2 * columns);
  const bool is_narrow = gated || !swap_ab;
  return cuda::make_tensor_map(
      {first, 2, window, columns, 2 * columns}, is_narrow ? window : plan.shared.staging_chunks * kChunkN,
      is_narrow ? cuda::kSwizzleBytes / 2 : cuda::kSwizzleBytes, {{params.m + 1, 2 * columns}});
}

template <WeightFormat kFormat>
void launch_grouped(const DeviceCall& call, const GroupedGemmParams& grouped, const Plan& plan,
                    const GroupedWork& work) {
  const GemmParams& params = grouped.gemm;
  Arguments arguments{.weights = {}, .tokens = {}, .out = {}, .params = params, .plan = plan};
  arguments.grouped = {work, grouped.expert_bytes, box_tokens(plan.scheduler)};
  if (!traits_of(kFormat).converts_weights) {
    arguments.weights.boxes = make_weight_map(grouped, work.is_gated() && plan.kernel.swap_ab);
  }
  if (work.sources == nullptr) {
    arguments.tokens.boxes = cuda::make_tensor_map(token_bytes(params), arguments.grouped.box_tokens);
  }
  if (plan.shared.staging_chunks > 0) arguments.out = make_output_map(params, plan, work.is_gated());
  launch_planned<kFormat, true>(call, arguments);
}

}  // namespace narrows::gemm::sm90
