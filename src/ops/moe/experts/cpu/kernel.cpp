// Pairs are sorted by expert, so that each expert's weights are read once, for consecutive rows.
#include <cstring>
#include <numeric>
#include <vector>

#include "core/views.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/operands.h"
#include "ops/moe/experts/cpu/rows.h"
#include "ops/moe/experts/kernels.h"

namespace narrows {
namespace {

struct SortedPairs {
  /// Expert e has the rows starts[e] to starts[e + 1] - 1.
  std::vector<int32_t> starts;
  std::vector<int32_t> row_of_pair;  // Or -1.
  std::vector<int32_t> pair_of_row;

  explicit SortedPairs(const MoeParams& params) : starts(params.experts + 1), row_of_pair(params.pairs()) {
    for (int64_t pair_index = 0; pair_index < params.pairs(); ++pair_index) {
      row_of_pair[pair_index] = params.expert(pair_index);
      if (row_of_pair[pair_index] >= 0) ++starts[row_of_pair[pair_index]];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    pair_of_row.resize(rows());
    for (int64_t pair_index = params.pairs() - 1; pair_index >= 0; --pair_index) {
      if (row_of_pair[pair_index] < 0) continue;
      row_of_pair[pair_index] = --starts[row_of_pair[pair_index]];
      pair_of_row[row_of_pair[pair_index]] = static_cast<int32_t>(pair_index);
    }
  }

  [[nodiscard]] int64_t rows() const { return starts.back(); }
};

/// Prepares each token once, and copies it to the rows of its pairs. `gemm` is pointed at those.
CodeBuffer gather_tokens(const DeviceCall& call, const MoeProblem& problem, const SortedPairs& sorted,
                         GemmParams& gemm) {
  GemmParams by_token = gemm;
  by_token.m = problem.params.tokens;
  const CodeBuffer tokens = problem.token_codes(call, by_token);
  gemm.a_dtype = by_token.a_dtype;
  CodeBuffer rows = allocate_activations(call, gemm);
  auto* codes = static_cast<uint8_t*>(rows.codes.data);
  auto* scales = static_cast<float*>(rows.floats.data);
  const int64_t blocks = rows.floats.numel() / gemm.m;
  call.for_each_on_host(gemm.m, gemm.k / 4, [&](int64_t row) {
    const int64_t token = sorted.pair_of_row[row] / problem.params.top_k;
    std::memcpy(codes + row * gemm.a_stride, by_token.a + token * by_token.a_stride, gemm.k * gemm.a_bytes());
    for (int64_t block = 0; block < blocks; ++block) {
      scales[row + block * gemm.a_scale_block_stride] = by_token.a_scale[token + block * by_token.a_scale_block_stride];
    }
  });
  return rows;
}

Tensor multiply(const DeviceCall& call, const SortedPairs& sorted, GroupedGemmParams projection) {
  Tensor results = call.scratch(DType::kFloat32, {sorted.rows(), projection.gemm.n});
  projection.gemm.out = results.data;
  std::vector<GemmParams> gemms;
  for (int64_t expert = 0; expert < projection.experts; ++expert) {
    const int64_t first = sorted.starts[expert];
    const int64_t count = sorted.starts[expert + 1] - first;
    if (count > 0) gemms.push_back(projection.of_expert(expert, first, count, first));
  }
  run_cpu_gemms(call, gemms);
  return results;
}

/// The input of the down projection, [rows, intermediate].
Tensor activations(const DeviceCall& call, const MoeProblem& problem, const SortedPairs& sorted) {
  const MoeParams& params = problem.params;
  GroupedGemmParams projection = describe_grouped_gemm(problem.w_gate_up, sorted.rows());
  const CodeBuffer codes = gather_tokens(call, problem, sorted, projection.gemm);
  const Tensor gate_up = multiply(call, sorted, projection);
  cpu::with_current_isa([&](auto isa) {
    call.for_each_on_host(sorted.rows(), params.intermediate, [&](int64_t row) {
      activate_row<decltype(isa)::value>(params, sorted.pair_of_row[row],
                                         static_cast<float*>(gate_up.data) + row * gate_up.strides[0]);
    });
  });
  return narrow(gate_up, 1, 0, params.intermediate);
}

}  // namespace

std::string_view fused_moe_cpu_unsupported_reason(const DeviceCall& call, const MoeProblem& problem) {
  const std::string_view first = gemm::cpu_unsupported_reason(call, describe_gemm(problem.w_gate_up, 0));
  return first.empty() ? gemm::cpu_unsupported_reason(call, describe_gemm(problem.w_down, 0)) : first;
}

void fused_moe_cpu(const DeviceCall& call, const MoeProblem& problem) {
  const MoeParams& params = problem.params;
  const SortedPairs sorted(params);
  Tensor results;
  if (sorted.rows() > 0) {
    GroupedGemmParams down = describe_grouped_gemm(problem.w_down, sorted.rows());
    const Tensor floats = activations(call, problem, sorted);
    const CodeBuffer codes = prepare_activations(call, floats, problem.w_down, down.gemm);
    results = multiply(call, sorted, down);
  }
  cpu::with_current_isa([&](auto isa) {
    call.for_each_on_host(params.tokens, params.top_k * params.hidden, [&](int64_t token) {
      combine_token<decltype(isa)::value>(params, token, sorted.row_of_pair.data(),
                                          static_cast<const float*>(results.data));
    });
  });
}

}  // namespace narrows
