// A task is a strip of two vectors of weight rows. It widens them as it goes, for a few tokens at a time.
#include "cpu/vector_formats.h"
#include "ops/mla_preprocess/product.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;
using simd::kLanes;

constexpr int64_t kStripRows = 2 * kLanes;
constexpr int64_t kProductsWorthAThread = 1 << 17;

struct Strip {
  const FloatProduct& product;
  const float* x;
  int64_t batch;
  int64_t row;

  NARROWS_INLINE void finish(int64_t token, int64_t first_row, F32 sums) const {
    if (product.bias != nullptr) sums += simd::load<F32>(product.bias + first_row);
    const int64_t place = (token * product.batches + batch) * product.out_width + first_row;
    if (product.out_scales == nullptr) return simd::store_floats(product.out, product.dtype, place, sums);
    const F32 quotients = simd::rounded_lanes(product.dtype, sums) * (1 / product.out_scales[batch]);
    simd::store_codes(CodeType::kInt8, static_cast<uint8_t*>(product.out), place,
                      simd::encode_lanes(CodeType::kInt8, simd::rounded_lanes(DType::kFloat16, quotients), -128));
  }

  template <DType kType, int kTokens>
  NARROWS_KERNEL void multiply_tile(int64_t first_token) const {
    const uint16_t* weights[2] = {product.weights + product.weight_index(batch, row, 0),
                                  product.weights + product.weight_index(batch, row + kLanes, 0)};
    const int64_t k = product.k;
    const int64_t stride = product.batches * k;
    const float* tokens = x + first_token * stride + batch * k;
    F32 sums[kTokens][2] = {};
    for (int64_t column = 0; column < k; ++column) {
      const F32 low = simd::load_floats(weights[0], kType, column * FloatProduct::kPanel);
      const F32 high = simd::load_floats(weights[1], kType, column * FloatProduct::kPanel);
      NARROWS_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const F32 value = simd::broadcast(tokens[token * stride + column]);
        sums[token][0] = simd::multiply_add(low, value, sums[token][0]);
        sums[token][1] = simd::multiply_add(high, value, sums[token][1]);
      }
    }
    F32 results[2 * kTokens];  // A loop that is not unrolled would keep `sums` in memory throughout.
    NARROWS_UNROLL
    for (int i = 0; i < 2 * kTokens; ++i) results[i] = sums[i / 2][i % 2];
    for (int i = 0; i < 2 * kTokens; ++i) finish(first_token + i / 2, row + i % 2 * kLanes, results[i]);
  }

  /// Tiles of kTokens while they fit, and then of half as many.
  template <DType kType, int kTokens = simd::kFloatTileTokens>
  void multiply(int64_t token = 0) const {
    for (; token + kTokens <= product.tokens; token += kTokens) multiply_tile<kType, kTokens>(token);
    if constexpr (kTokens > 1) multiply<kType, kTokens / 2>(token);
  }
};

}  // namespace

template <>
void multiply_widened<cpu::Isa::NARROWS_ISA>(const Context& context, const FloatProduct& product, const float* x) {
  const int64_t strips = product.n / kStripRows;
  const int64_t grain = ceil_div(kProductsWorthAThread, product.tokens * product.k * kStripRows);
  for_each_range(context, product.batches * strips, grain, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const Strip strip = {product, x, index / strips, index % strips * kStripRows};
      product.dtype == DType::kBFloat16 ? strip.multiply<DType::kBFloat16>() : strip.multiply<DType::kFloat16>();
    }
  });
}

}  // namespace narrows
