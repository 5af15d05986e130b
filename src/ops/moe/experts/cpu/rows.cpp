#include "ops/moe/experts/cpu/rows.h"

#include "cpu/vector_math.h"
#include "cpu/vector_rows.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;

NARROWS_INLINE F32 load_some(const float* from, int64_t count) {
  return simd::load_some_floats(from, DType::kFloat32, 0, count);
}

NARROWS_INLINE F32 add_bias(F32 values, const ExpertBias& bias, int expert, int64_t first, int64_t count) {
  if (bias.data == nullptr) return values;
  return values + simd::load_some_floats(bias.data, bias.dtype, expert * bias.size + first, count);
}

}  // namespace

template <>
void activate_row<cpu::Isa::NARROWS_ISA>(const MoeParams& params, int64_t pair_index, float* gate_up) {
  const MoeParams moe = params;  // A copy that no store can alias.
  const int expert = moe.expert(pair_index);
  const float weight = moe.input_weight(pair_index);
  simd::for_each_vector(
      moe.intermediate, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        const auto at = [&](int64_t column) __attribute__((always_inline)) {
          return add_bias(weight * load_some(gate_up + column, count), moe.gate_up_bias, expert, column, count);
        };
        simd::store_some_floats(gate_up, DType::kFloat32, first, count,
                                simd::gated_activation(moe.activation, at(first), at(moe.intermediate + first)));
      });
}

template <>
void combine_token<cpu::Isa::NARROWS_ISA>(const MoeParams& params, int64_t token, const int32_t* rows,
                                          const float* results) {
  const MoeParams moe = params;
  if (!moe.has_output(token)) return;
  simd::for_each_vector(
      moe.hidden, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        F32 sum = {};
        for (int64_t pair_index = token * moe.top_k; pair_index < (token + 1) * moe.top_k; ++pair_index) {
          if (rows[pair_index] < 0) continue;
          const F32 result = load_some(results + rows[pair_index] * moe.hidden + first, count);
          sum += moe.output_weight(pair_index) * add_bias(result, moe.down_bias, moe.expert(pair_index), first, count);
        }
        simd::store_some_floats(moe.out, moe.dtype, token * moe.hidden + first, count, sum);
      });
}

}  // namespace narrows
