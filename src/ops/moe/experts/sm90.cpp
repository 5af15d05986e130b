// fused_moe on Hopper: dispatch, grouped GEMM, activation, grouped GEMM and combine, in one PDL chain. Where it can,
// the first GEMM does the activation too. docs/ops/moe.md explains the design.
#include <algorithm>

#include "kernels/gemm/operands.h"
#include "kernels/gemm/sm90/grouped/plan.h"
#include "ops/moe/experts/cuda/launch.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

using moe::CodeRows;
using moe::FloatRows;

/// The first `size` columns of a matrix with dense rows, placed so that they end at column `end`.
FloatRows float_rows(const Tensor& matrix, int64_t size, int64_t end) {
  constexpr int64_t kVector = 8;
  const int64_t stride = matrix.shape[0] == 1 ? 0 : matrix.strides[0];
  const bool aligned = is_aligned(matrix.data, 16) && stride * size_of(matrix.dtype) % 16 == 0 && size % kVector == 0 &&
                       end % kVector == 0;
  return {matrix.data, stride, static_cast<int>(end - size), static_cast<int>(size), aligned};
}

CodeRows code_rows(const CodeBuffer& buffer, const GemmParams& gemm) {
  return {static_cast<uint8_t*>(buffer.codes.data), static_cast<int>(gemm.a_stride), gemm.a_type,
          static_cast<float*>(buffer.floats.data), gemm.a_scale_block_stride};
}

}  // namespace

std::string_view fused_moe_sm90_unsupported_reason(const DeviceCall& /*call*/, const MoeProblem& problem) {
  const auto is_compiled = [](const QuantizedWeight& weight) {
    return gemm::sm90::has_grouped_kernels(describe_gemm(weight, 0).b.format);
  };
  return is_compiled(problem.arguments.w_gate_up) && is_compiled(problem.arguments.w_down)
             ? ""
             : "it is not compiled for this weight format";
}

void fused_moe_sm90(const DeviceCall& call, const MoeProblem& problem) {
  const FusedMoeArguments& arguments = problem.arguments;
  const MoeParams& params = problem.params;
  using namespace gemm;
  using namespace gemm::sm90;
  using namespace moe;
  GroupedGemmParams gate_up = describe_grouped_gemm(arguments.w_gate_up, params.tokens);
  GroupedGemmParams down = describe_grouped_gemm(arguments.w_down, 0);
  gate_up.gemm.out_dtype = down.gemm.out_dtype = params.dtype;
  const ExpertTiling tiling = choose_tiling(params.pairs(), params.experts, gate_up.gemm, down.gemm);
  const int64_t rows = tiling.tokens;
  const Tensor x = call.dense_rows(arguments.x);
  const CodeBuffer tokens = allocate_activations(call, gate_up.gemm);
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
                  float_rows(x, params.hidden, gate_up.gemm.k), code_rows(tokens, gate_up.gemm));
  GroupedWork work = {.tiles = tiles, .sources = token_of_row, .swiglu_limit = params.limit};
  const CodeRows codes = code_rows(activations, down.gemm);
  const bool can_fuse = can_fuse_swiglu(gate_up.gemm, tiling);
  if (can_fuse && !tiling.swap_ab && down.gemm.k == params.intermediate) {
    gate_up.gemm.out = codes.codes;
    work.block_scales = codes.scales;
    work.block_scale_stride = codes.block_stride;
    run_grouped_gemm(call, gate_up, tiling, work);
  } else {
    // Gated results are read in whole vectors, which a shard may begin inside.
    const auto first_gemm_rows = [&](int count) {
      return float_rows(rows_of(count * params.intermediate), params.intermediate, down.gemm.k);
    };
    const bool gated = can_fuse && tiling.swap_ab && first_gemm_rows(1).aligned;
    if (!gated) work.swiglu_limit = 0;
    run_grouped_gemm(call, gate_up, tiling, work);
    activate_and_quantize(call, params, row_of_pair, first_gemm_rows(gated ? 1 : 2), gated, codes);
  }
  run_grouped_gemm(call, down, tiling, {.tiles = tiles, .is_ready = true});
  combine(call, params, row_of_pair, float_rows(rows_of(params.hidden), params.hidden, params.hidden));
}

}  // namespace narrows
