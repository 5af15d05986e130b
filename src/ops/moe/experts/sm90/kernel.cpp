// Up to five launches, each overlapping the one before it. docs/ops/moe.md explains the design.
#include <algorithm>

#include "kernels/gemm/operands.h"
#include "ops/moe/experts/kernels.h"
#include "ops/moe/experts/sm90/steps.h"

namespace narrows {
namespace sm90 {
namespace {

/// The first `size` columns of a matrix with dense rows, placed so that they end at column `end`.
FloatRows float_rows(const Tensor& matrix, int64_t size, int64_t end) {
  constexpr int64_t kVector = 8;
  const int64_t stride = matrix.shape[0] == 1 ? 0 : matrix.strides[0];
  const bool aligned = is_aligned(matrix.data, 16) && stride * size_of(matrix.dtype) % 16 == 0 && size % kVector == 0 &&
                       end % kVector == 0;
  return {matrix.data, stride, static_cast<int>(end - size), static_cast<int>(size), aligned};
}

CodeRows code_rows(const CodeBuffer& buffer, const GemmParams& product) {
  return {static_cast<uint8_t*>(buffer.codes.data), static_cast<int>(product.a_stride), product.a_type(),
          static_cast<float*>(buffer.floats.data), product.a_scale_block_stride};
}

}  // namespace
}  // namespace sm90

void fused_moe_sm90(const DeviceCall& call, const FusedMoeArguments& arguments, const MoeParams& params) {
  using namespace sm90;
  ExpertParams gate_up = describe_experts(arguments.w_gate_up, params.tokens);
  ExpertParams down = describe_experts(arguments.w_down, 0);
  gate_up.product.out_dtype = down.product.out_dtype = params.dtype;
  const Grouping grouping = choose_grouping(params.slots(), params.experts, gate_up.product, down.product);
  const int64_t rows = grouping.tokens;
  const Tensor x = call.dense_rows(arguments.x);
  const CodeBuffer tokens = allocate_activations(call, gate_up.product);
  gate_up.product.m = down.product.m = rows;
  const CodeBuffer activations = allocate_activations(call, down.product);

  const Tensor lists = call.scratch(DType::kInt32, {2 * int64_t{grouping.groups} + params.slots() + rows});
  auto* groups = static_cast<TokenGroup*>(lists.data);
  auto* row_of_slot = reinterpret_cast<int32_t*>(groups + grouping.groups);
  int32_t* token_of_row = row_of_slot + params.slots();
  // The second product overwrites the results of the first.
  const Tensor results = call.scratch(params.dtype, {rows * std::max(gate_up.product.n, down.product.n)});
  gate_up.product.out = down.product.out = results.data;
  const auto rows_of = [&](int64_t columns) { return Tensor::contiguous(results.data, params.dtype, {rows, columns}); };

  dispatch_tokens(call, params, {grouping, groups, row_of_slot, token_of_row},
                  float_rows(x, params.hidden, gate_up.product.k), code_rows(tokens, gate_up.product));
  GroupedWork work = {.groups = groups, .sources = token_of_row, .swiglu_limit = params.limit};
  const CodeRows codes = code_rows(activations, down.product);
  const bool gates = can_gate(gate_up.product, grouping);
  if (gates && grouping.tokens_left && down.product.k == params.intermediate) {
    gate_up.product.out = codes.codes;
    work.block_scales = codes.scales;
    work.block_scale_stride = codes.block_stride;
    multiply_groups(call, gate_up, grouping, work);
  } else {
    // Gated results are read in whole vectors, which a shard may begin inside.
    const auto halves = [&](int count) {
      return float_rows(rows_of(count * params.intermediate), params.intermediate, down.product.k);
    };
    const bool gated = gates && !grouping.tokens_left && halves(1).aligned;
    if (!gated) work.swiglu_limit = 0;
    multiply_groups(call, gate_up, grouping, work);
    activate_slots(call, params, row_of_slot, halves(gated ? 1 : 2), gated, codes);
  }
  multiply_groups(call, down, grouping, {.groups = groups, .is_ready = true});
  combine_slots(call, params, row_of_slot, float_rows(rows_of(params.hidden), params.hidden, params.hidden));
}

}  // namespace narrows
