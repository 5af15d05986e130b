#include "cpu/vector_math.h"
#include "cpu/vector_rows.h"
#include "ops/fused_quantize/params.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;

/// The parameters come by value, so that no store can alias them.
template <DType kType>
void normalize_row(const NormParams params, int64_t row) {
  const int64_t columns = params.y.columns;
  const bool adds = params.residual != nullptr;
  F32 squares = {};
  simd::for_each_vector(
      columns, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        F32 sums = simd::load_some_floats(params.x, kType, row * params.x_stride + first, count);
        if (adds) {
          sums += simd::load_some_floats(params.residual, kType, row * params.residual_stride + first, count);
          sums = simd::rounded_lanes(kType, sums);
          simd::store_some_floats(params.residual_out, kType, row * columns + first, count, sums);
        }
        squares += sums * sums;
      });
  float total = 0;
  for (int lane = 0; lane < simd::kLanes; ++lane) total += squares[lane];
  const float inverse_rms = 1 / __builtin_sqrtf(total / static_cast<float>(columns) + params.eps);
  const void* sums = adds ? params.residual_out : params.x;
  const int64_t start = row * (adds ? columns : params.x_stride);
  simd::for_each_vector(
      columns, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        const F32 weights = simd::load_some_floats(params.weight, params.weight_dtype, first, count);
        const F32 normalized = simd::load_some_floats(sums, kType, start + first, count) * inverse_rms;
        simd::store_some_floats(params.y.data, kType, row * columns + first, count,
                                normalized * (weights + params.weight_offset));
      });
}

}  // namespace

template <>
void compute_row_cpu<cpu::Isa::NARROWS_ISA>(const NormParams& params, int64_t row) {
  if (params.y.dtype == DType::kFloat32) return normalize_row<DType::kFloat32>(params, row);
  if (params.y.dtype == DType::kBFloat16) return normalize_row<DType::kBFloat16>(params, row);
  normalize_row<DType::kFloat16>(params, row);
}

template <>
void compute_row_cpu<cpu::Isa::NARROWS_ISA>(const GatedParams& params, int64_t row) {
  const GatedParams own = params;
  const FloatResult& y = own.y;
  simd::for_each_vector(
      y.columns, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        const F32 gates = simd::load_some_floats(own.gate_up, y.dtype, row * own.stride + first, count);
        const F32 ups = simd::load_some_floats(own.gate_up, y.dtype, row * own.stride + y.columns + first, count);
        simd::store_some_floats(y.data, y.dtype, row * y.columns + first, count,
                                simd::gated_activation(own.activation, gates, ups));
      });
}

}  // namespace narrows
