// Keys lie transposed within a page, so both GEMMs broadcast a row's element against a vector of the cache, and no
// accumulator needs a reduction across lanes. A row adds its terms in the same order in any tile.
#include "cpu/vector_formats.h"
#include "cpu/vector_math.h"
#include "ops/gqa_attention/reference.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;
using simd::kLanes;

/// c[row][0 .. n) += Σ a[row][i] · b[i][0 .. n), for i below k. The rows of `a` and `c` are a stride apart.
struct Gemm {
  const float* a;
  int64_t a_stride;
  const uint16_t* b;
  float* c;
  int64_t c_stride;
  int64_t n;  // Also the stride of `b`.
  int64_t k;
  bool starts_at_zero;
};

template <DType kType, int kRows, int kVectors>
NARROWS_KERNEL void multiply_columns(const Gemm& gemm, int64_t column) {
  F32 acc[kRows][kVectors];
  NARROWS_UNROLL for (int row = 0; row < kRows; ++row) {
    NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) acc[row][v] =
        gemm.starts_at_zero ? F32{} : simd::load<F32>(gemm.c + row * gemm.c_stride + column + v * kLanes);
  }
  for (int64_t i = 0; i < gemm.k; ++i) {
    F32 b[kVectors];
    NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) b[v] =
        simd::load_floats(gemm.b, kType, i * gemm.n + column + v * kLanes);
    NARROWS_UNROLL for (int row = 0; row < kRows; ++row) {
      const F32 a = simd::broadcast(gemm.a[row * gemm.a_stride + i]);
      NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) acc[row][v] = simd::multiply_add(a, b[v], acc[row][v]);
    }
  }
  float* c = gemm.c + column;
  const int64_t stride = gemm.c_stride;
  NARROWS_UNROLL for (int row = 0; row < kRows; ++row) {
    NARROWS_UNROLL for (int v = 0; v < kVectors; ++v) simd::store(c + row * stride + v * kLanes, acc[row][v]);
  }
}

template <DType kType, int kRows = kGqaTileRows>
void multiply(const Gemm& gemm, int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply<kType, kRows - 1>(gemm, rows);
  }
  // Twelve accumulators fit in AVX2's registers beside the operands.
  constexpr int kVectors = kRows <= 3 && 4 * kLanes <= kGqaPageTokens ? 4 : 2;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= gemm.n; column += kVectors * kLanes) {
    multiply_columns<kType, kRows, kVectors>(gemm, column);
  }
  for (; column < gemm.n; column += kLanes) multiply_columns<kType, kRows, 1>(gemm, column);
}

/// Turns scores into e^(score - max) in place, and returns their sum. It overwrites a vector past their end.
float exponentiate(float* scores, int64_t count) {
  constexpr float kNegligible = -80;  // Lower still come subnormal numbers, which are slow on some processors.
  const F32 lowest = simd::broadcast(-__builtin_inff());
  simd::store(scores + count, lowest);
  F32 maxima = lowest;
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto each = simd::load<F32>(scores + i);
    maxima = each > maxima ? each : maxima;
  }
  float most = maxima[0];
  for (int lane = 1; lane < kLanes; ++lane) most = larger(most, maxima[lane]);
  F32 sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 x = simd::load<F32>(scores + i) - most;
    const F32 weights = x < kNegligible ? F32{} : simd::exponential(x < kNegligible ? F32{} : x);
    simd::store(scores + i, weights);
    sums += weights;
  }
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  return total;
}

template <DType kType>
void attend(const GqaParams& params, int64_t kv_head, int64_t first_row, float* scores) {
  const auto rows = smaller<int64_t>(kGqaTileRows, params.rows() - first_row);
  const int64_t last_row = first_row + rows - 1;
  const int64_t stride = params.score_stride();
  const int64_t dim = params.dim;
  for (int64_t key = params.first_key(first_row) & -kGqaPageTokens; key < params.end_key(last_row);
       key += kGqaPageTokens) {
    multiply<kType>({params.query(kv_head, first_row), dim, params.key(kv_head, key), scores + key, stride,
                     kGqaPageTokens, dim, true},
                    rows);
  }
  float totals[kGqaTileRows];
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = params.first_key(first_row + row);
    totals[row] = exponentiate(scores + row * stride + first, params.end_key(first_row + row) - first);
  }

  alignas(simd::kVectorBytes) float sums[kGqaTileRows * kGqaMaxHeadDim];
  memset(sums, 0, rows * dim * sizeof(float));
  const auto add_values = [&](int64_t row, int64_t count, int64_t first, int64_t end) {
    for (int64_t next = 0; first < end; first = next) {
      next = smaller(round_up(first + 1, kGqaPageTokens), end);
      multiply<kType>({scores + row * stride + first, stride, params.value(kv_head, first), sums + row * dim, dim, dim,
                       next - first, false},
                      count);
    }
  };
  // The rows share only the values that all of them see, since a zero weight would not hide a NaN.
  const int64_t shared_first = params.first_key(last_row);
  const int64_t shared_end = larger(shared_first, params.end_key(first_row));
  for (int64_t row = 0; row < rows; ++row) {
    add_values(row, 1, params.first_key(first_row + row), smaller(shared_first, params.end_key(first_row + row)));
  }
  add_values(0, rows, shared_first, shared_end);
  for (int64_t row = 0; row < rows; ++row) {
    add_values(row, 1, shared_end, params.end_key(first_row + row));
    float* out = params.result(kv_head, first_row + row);
    const float inverse = 1 / totals[row];
    for (int64_t i = 0; i < dim; i += kLanes) simd::store(out + i, simd::load<F32>(sums + row * dim + i) * inverse);
  }
}

}  // namespace

template <>
void gqa_append_cpu<cpu::Isa::NARROWS_ISA>(const GqaParams& params, int64_t token, int64_t kv_head) {
  float key[kGqaMaxHeadDim];
  rotate_heads(params, token, kv_head, key);
  const float* value = params.input(token, params.heads() + params.kv_heads + kv_head);
  uint16_t* cached_key = params.key(kv_head, params.position + token);
  uint16_t* cached_value = params.value(kv_head, params.position + token);
  for (int64_t i = 0; i < params.dim; i += kLanes) {
    uint16_t words[kLanes];
    simd::store_floats(words, params.cache_dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16, 0,
                       simd::load<F32>(key + i));
    for (int lane = 0; lane < kLanes; ++lane) cached_key[(i + lane) * kGqaPageTokens] = words[lane];
    simd::store_floats(cached_value, params.cache_dtype, i, simd::load<F32>(value + i));
  }
}

template <>
void gqa_attend_cpu<cpu::Isa::NARROWS_ISA>(const GqaParams& params, int64_t kv_head, int64_t first_row, float* scores) {
  if (params.cache_dtype == DType::kFloat16) return attend<DType::kFloat16>(params, kv_head, first_row, scores);
  attend<DType::kBFloat16>(params, kv_head, first_row, scores);
}

}  // namespace narrows
