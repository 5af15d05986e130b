#include "ops/moe/experts/cuda/chain.h"

#include <algorithm>

#include "core/views.h"
#include "kernels/gemm/cuda/tile_scheduler.h"
#include "kernels/gemm/operands.h"
#include "ops/moe/experts/cuda/launch.h"

namespace narrows {
namespace {

using moe::CodeRows;
using moe::FloatRows;

/// The first `size` columns of a matrix with dense rows, placed so that they end at column `end`.
FloatRows float_rows(const Tensor& matrix, int64_t size, int64_t end) {
  constexpr int64_t kVector = 8;
  const int64_t stride = count_rows(matrix.shape) == 1 ? 0 : row_stride(matrix).value_or(0);
  const bool aligned = is_aligned(matrix.data, 16) && stride * size_of(matrix.dtype) % 16 == 0 && size % kVector == 0 &&
                       end % kVector == 0;
  return {matrix.data, stride, static_cast<int>(end - size), static_cast<int>(size), aligned};
}

CodeRows code_rows(const CodeBuffer& buffer, const GemmParams& gemm) {
  return {static_cast<uint8_t*>(buffer.codes.data),
          static_cast<int>(gemm.a_stride / gemm.a_bytes()),
          gemm.a_type,
          static_cast<float*>(buffer.floats.data),
          gemm.a_scale_block_stride,
          gemm.a_is_float};
}

/// With few tokens, DRAM would idle while the pairs are sorted.
moe::ExpertPrefetch plan_expert_prefetch(const DeviceCall& call, const MoeParams& params,
                                         const GroupedGemmParams& gate_up) {
  constexpr int64_t kMaxTokens = 128;
  constexpr int64_t kMaxPairs = 8;
  if (params.counts != nullptr || params.tokens > kMaxTokens) return {};
  const int64_t bytes = (params.tokens == 1 ? 4 : 8) << 20;
  const int pairs = static_cast<int>(std::min(params.pairs(), kMaxPairs));
  const int ctas = static_cast<int>(ceil_div(count_prefetch_ctas(call.gpu()), pairs));
  return {prefetch_first_k_blocks(gate_up.gemm, gate_up.gemm.n, 1, bytes / pairs, ctas), pairs, gate_up.expert_bytes};
}

}  // namespace

void run_moe_chain(const DeviceCall& call, const MoeProblem& problem, const GroupedGemm& family) {
  const MoeParams& params = problem.params;
  using namespace gemm;
  using namespace moe;
  GroupedGemmParams gate_up = describe_grouped_gemm(problem.w_gate_up, params.tokens);
  GroupedGemmParams down = describe_grouped_gemm(problem.w_down, 0);
  gate_up.gemm.out_dtype = down.gemm.out_dtype = params.dtype;
  gate_up.gemm.a_dtype = down.gemm.a_dtype = operand_dtype(call.device(), params.dtype);
  const ExpertTiling tiling =
      family.choose_tiling(call.gpu(), params.pairs(), problem.expected_pairs, params.experts, gate_up.gemm, down.gemm);
  const int64_t rows = tiling.tokens;
  // The first GEMM gathers whole K blocks.
  const bool is_in_place =
      gate_up.gemm.a_is_float && params.hidden % kBlockK == 0 && is_readable_in_place(call, problem.x, gate_up.gemm);
  const bool is_prepared = problem.x_scale || is_in_place;
  const Tensor x = is_prepared ? Tensor() : call.dense_rows(problem.x);
  CodeBuffer tokens;
  if (is_in_place) {
    attach_floats(problem.x, gate_up.gemm);
  } else {
    tokens = problem.x_scale ? attach_activations(call, problem.x, *problem.x_scale, gate_up.gemm, true)
                             : allocate_activations(call, gate_up.gemm);
  }
  gate_up.gemm.m = down.gemm.m = rows;
  const CodeBuffer activations = allocate_activations(call, down.gemm);

  const Tensor lists = call.scratch(DType::kInt32, {2 * int64_t{tiling.tiles} + params.pairs() + rows});
  auto* tiles = static_cast<ExpertTile*>(lists.data);
  auto* row_of_pair = reinterpret_cast<int32_t*>(tiles + tiling.tiles);
  int32_t* token_of_row = row_of_pair + params.pairs();
  // The second GEMM overwrites the results of the first.
  const Tensor results = call.scratch(params.dtype, {rows * std::max(gate_up.gemm.n, down.gemm.n)});
  gate_up.gemm.out = down.gemm.out = results.data;
  const auto rows_of = [&](int64_t columns) { return Tensor::contiguous(results.data, params.dtype, {rows, columns}); };

  dispatch_tokens(call, params, {tiling, tiles, row_of_pair, token_of_row},
                  is_prepared ? FloatRows() : float_rows(x, params.hidden, gate_up.gemm.k),
                  code_rows(tokens, gate_up.gemm), plan_expert_prefetch(call, params, gate_up));
  GroupedWork work = {.tiles = tiles, .sources = token_of_row, .swiglu_limit = params.activation.limit};
  const CodeRows codes = code_rows(activations, down.gemm);
  const bool can_fuse =
      params.is_plain_swiglu() && family.can_fuse_swiglu != nullptr && family.can_fuse_swiglu(gate_up.gemm, tiling);
  if (can_fuse && (!tiling.swap_ab || down.gemm.a_is_float) && down.gemm.k == params.intermediate) {
    gate_up.gemm.out = codes.codes;
    down.gemm.a_stride = params.intermediate * down.gemm.a_bytes();
    work.block_scales = codes.scales;
    work.block_scale_stride = codes.block_stride;
    family.run(call, gate_up, tiling, work);
  } else {
    // Gated results are read in whole vectors, which a shard may begin inside.
    const auto first_gemm_rows = [&](int count) {
      return float_rows(rows_of(count * params.intermediate), params.intermediate, down.gemm.k);
    };
    const bool gated = can_fuse && tiling.swap_ab && first_gemm_rows(1).aligned;
    if (!gated) work.swiglu_limit = 0;
    family.run(call, gate_up, tiling, work);
    activate_and_quantize(call, params, row_of_pair, first_gemm_rows(gated ? 1 : 2), gated, codes);
  }
  family.run(call, down, tiling, {.tiles = tiles, .is_ready = true});
  combine(call, params, row_of_pair, float_rows(rows_of(params.hidden), params.hidden, params.hidden));
}

}  // namespace narrows
