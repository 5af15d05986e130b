#include "ops/moe/experts/cpu/rows.h"

#include "cpu/vector_formats.h"
#include "cpu/vector_math.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;
using simd::kLanes;

/// Calls body(first, count) for each vector of a row. Only the last call's count can be below kLanes, or not constant.
template <class Body>
NARROWS_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) body(first, kLanes);
  if (first < size) body(first, size - first);
}

NARROWS_INLINE F32 load_some(const float* from, int64_t count) {
  F32 values = {};
  memcpy(&values, from, count * sizeof(float));
  return values;
}

}  // namespace

template <>
void activate_row<cpu::Isa::NARROWS_ISA>(const MoeParams& params, float* gate_up) {
  const F32 limit = simd::broadcast(params.limit);
  const auto capped = [limit](F32 values) { return values > limit ? limit : values; };
  const float* ups = gate_up + params.intermediate;
  for_each_vector(
      params.intermediate, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        const F32 gate = capped(load_some(gate_up + first, count));
        const F32 up = capped(-capped(-load_some(ups + first, count)));
        const F32 activation = gate * simd::sigmoid(gate) * up;
        memcpy(gate_up + first, &activation, count * sizeof(float));
      });
}

template <>
void combine_token<cpu::Isa::NARROWS_ISA>(const MoeParams& params, int64_t token, const int32_t* rows,
                                          const float* results) {
  const MoeParams moe = params;  // A copy that no store can alias.
  for_each_vector(
      moe.hidden, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        F32 sum = {};
        for (int64_t pair_index = token * moe.top_k; pair_index < (token + 1) * moe.top_k; ++pair_index) {
          if (rows[pair_index] >= 0)
            sum += moe.weight(pair_index) * load_some(results + rows[pair_index] * moe.hidden + first, count);
        }
        const int64_t index = token * moe.hidden + first;
        if (count == kLanes) return simd::store_floats(moe.out, moe.dtype, index, sum);
        for (int64_t lane = 0; lane < count; ++lane) store_float(moe.out, moe.dtype, index + lane, sum[lane]);
      });
}

}  // namespace narrows
