// The launch of the main loop over a list of groups.
#pragma once

#include "cuda/sm90/tma.cuh"
#include "kernels/gemm/sm90/experts/loaders.cuh"
#include "kernels/gemm/sm90/experts/plan.h"

namespace narrows::sm90 {

/// On the left, a gated tile alternates between eight gates and their up projections, which puts each pair into one
/// thread.
inline CUtensorMap make_weight_map(const ExpertParams& params, bool gated) {
  const GemmParams& product = params.product;
  const int64_t stride = product.b.row_bytes;
  const cuda::MatrixInMemory rows = {product.b.codes, 1, gated ? 8 : product.n, product.k, stride};
  const cuda::OuterAxis experts = {params.experts, params.expert_bytes};
  if (!gated) return cuda::make_tensor_map(rows, kLeftLines, cuda::kSwizzleBytes, {{1, stride}, {1, stride}, experts});
  return cuda::make_tensor_map(
      rows, 8, cuda::kSwizzleBytes,
      {{2, product.n / 2 * stride, 2}, {product.n / 16, 8 * stride, kLeftLines / 16}, experts});
}

/// Layer t is a window of the rows that end before token t. A box that is placed from the end of its group's layer is
/// cut off there, and so spares the next group's results.
inline CUtensorMap make_result_map(const GemmParams& params, const Plan& plan, bool gated) {
  const bool is_left = plan.variant.tokens_left;
  const int window = is_left ? kWarpgroupLines : plan.tiles.tile_tokens;
  const int64_t columns = gated ? params.n / 2 : params.n;
  const auto* first = bits_as<const void*>(reinterpret_cast<uintptr_t>(params.out) - window * 2 * columns);
  return cuda::make_tensor_map(
      {first, 2, window, columns, 2 * columns}, gated || is_left ? window : plan.shared.staging_chunks * kChunkLines,
      gated || is_left ? cuda::kSwizzleBytes / 2 : cuda::kSwizzleBytes, {{params.m + 1, 2 * columns}});
}

template <GemmKind kKind>
void launch_experts(const DeviceCall& call, const ExpertParams& experts, const Plan& plan, const GroupedWork& work) {
  const GemmParams& params = experts.product;
  Arguments arguments{.weights = {}, .tokens = {}, .results = {}, .params = params, .plan = plan};
  arguments.experts = {work, experts.expert_bytes, box_tokens(plan.tiles)};
  if (!plan.variant.has_four_bit_weights()) {
    arguments.weights.boxes = make_weight_map(experts, work.is_gated() && !plan.variant.tokens_left);
  }
  if (work.sources == nullptr) {
    arguments.tokens.boxes =
        cuda::make_tensor_map({params.a, 1, params.m, params.k, params.a_stride}, arguments.experts.box_tokens);
  }
  if (plan.shared.staging_chunks > 0) arguments.results = make_result_map(params, plan, work.is_gated());
  if constexpr (kKind == GemmKind::kFp8Block) {
    if (plan.variant.tokens_left) return launch_variant<Variant{kKind, kBusyRows, true, true}>(call, arguments);
  }
  if (plan.variant.width == kLightGroup) {
    launch_variant<Variant{kKind, kLightGroup, false, true}>(call, arguments);
  } else {
    launch_variant<Variant{kKind, widest_group(kKind), false, true}>(call, arguments);
  }
}

}  // namespace narrows::sm90
