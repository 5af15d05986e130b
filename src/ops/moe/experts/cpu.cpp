// Slots are sorted by expert, so that each expert's weights are read once, for consecutive rows.
#include <cstring>
#include <numeric>
#include <vector>

#include "core/views.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/operands.h"
#include "ops/moe/experts/cpu_rows.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

struct SortedSlots {
  /// Expert e has the rows starts[e] to starts[e + 1] - 1.
  std::vector<int32_t> starts;
  std::vector<int32_t> row_of_slot;  // Or -1.
  std::vector<int32_t> token_of_row;

  explicit SortedSlots(const MoeParams& params) : starts(params.experts + 1), row_of_slot(params.slots()) {
    for (int64_t slot = 0; slot < params.slots(); ++slot) {
      row_of_slot[slot] = params.expert(slot);
      if (row_of_slot[slot] >= 0) ++starts[row_of_slot[slot]];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    token_of_row.resize(rows());
    for (int64_t slot = params.slots() - 1; slot >= 0; --slot) {
      if (row_of_slot[slot] < 0) continue;
      row_of_slot[slot] = --starts[row_of_slot[slot]];
      token_of_row[row_of_slot[slot]] = static_cast<int32_t>(slot / params.top_k);
    }
  }

  [[nodiscard]] int64_t rows() const { return starts.back(); }
};

/// Quantizes each token once, and copies it to the rows of its slots. `product` is pointed at those.
CodeBuffer gather_tokens(const DeviceCall& call, const FusedMoeArguments& arguments, const SortedSlots& sorted,
                         GemmParams& product) {
  GemmParams by_token = product;
  by_token.m = arguments.x.shape[0];
  const CodeBuffer tokens = quantize_activations(call, arguments.x, arguments.w_gate_up.scheme(), by_token);
  CodeBuffer rows = allocate_activations(call, product);
  auto* codes = static_cast<uint8_t*>(rows.codes.data);
  auto* scales = static_cast<float*>(rows.floats.data);
  const int64_t blocks = rows.floats.numel() / product.m;
  call.for_each_on_host(product.m, product.k / 4, [&](int64_t row) {
    const int64_t token = sorted.token_of_row[row];
    std::memcpy(codes + row * product.a_stride, by_token.a + token * by_token.a_stride, product.k);
    for (int64_t block = 0; block < blocks; ++block) {
      scales[row + block * product.a_scale_block_stride] =
          by_token.a_scale[token + block * by_token.a_scale_block_stride];
    }
  });
  return rows;
}

Tensor multiply(const DeviceCall& call, const SortedSlots& sorted, ExpertParams projection) {
  Tensor results = call.scratch(DType::kFloat32, {sorted.rows(), projection.product.n});
  projection.product.out = results.data;
  std::vector<GemmParams> products;
  for (int64_t expert = 0; expert < projection.experts; ++expert) {
    const int64_t first = sorted.starts[expert];
    const int64_t count = sorted.starts[expert + 1] - first;
    if (count > 0) products.push_back(projection.part(expert, first, count, first));
  }
  run_cpu_products(call, products);
  return results;
}

/// The input of the down projection, [rows, intermediate].
Tensor activations(const DeviceCall& call, const FusedMoeArguments& arguments, const MoeParams& params,
                   const SortedSlots& sorted) {
  ExpertParams projection = describe_experts(arguments.w_gate_up, sorted.rows());
  const CodeBuffer codes = gather_tokens(call, arguments, sorted, projection.product);
  const Tensor gate_up = multiply(call, sorted, projection);
  cpu::with_current_isa([&](auto isa) {
    call.for_each_on_host(sorted.rows(), params.intermediate, [&](int64_t row) {
      activate_row<decltype(isa)::value>(params, static_cast<float*>(gate_up.data) + row * gate_up.strides[0]);
    });
  });
  return narrow(gate_up, 1, 0, params.intermediate);
}

}  // namespace

void fused_moe_cpu(const DeviceCall& call, const FusedMoeArguments& arguments, const MoeParams& params) {
  const SortedSlots sorted(params);
  if (sorted.rows() == 0) return call.fill_zero(arguments.out);
  ExpertParams down = describe_experts(arguments.w_down, sorted.rows());
  const CodeBuffer codes =
      quantize_activations(call, activations(call, arguments, params, sorted), arguments.w_down.scheme(), down.product);
  const Tensor results = multiply(call, sorted, down);
  cpu::with_current_isa([&](auto isa) {
    call.for_each_on_host(params.tokens, params.top_k * params.hidden, [&](int64_t token) {
      sum_slots<decltype(isa)::value>(params, token, sorted.row_of_slot.data(),
                                      static_cast<const float*>(results.data));
    });
  });
}

}  // namespace narrows
