// The CPU's 16-bit GEMM. A task is an N block of two SIMD vectors. The microkernel converts the weights to float32 as
// it loads them, and applies them to a few tokens at a time.
#include "cpu/vector_formats.h"
#include "ops/mla_preprocess/gemm_f16.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;
using simd::kLanes;

constexpr int64_t kBlockN = 2 * kLanes;
constexpr int64_t kFmasWorthAThread = 1 << 17;

struct NBlock {
  const GemmF16Params& gemm;
  const float* x;
  int64_t batch;
  int64_t row;

  NARROWS_INLINE void epilogue(int64_t token, int64_t first_row, F32 acc) const {
    if (gemm.bias != nullptr) acc += simd::load<F32>(gemm.bias + first_row);
    const int64_t out_index = (token * gemm.batches + batch) * gemm.out_width + first_row;
    if (gemm.out_scales == nullptr) return simd::store_floats(gemm.out, gemm.dtype, out_index, acc);
    const F32 quotients = simd::rounded_lanes(gemm.dtype, acc) * (1 / gemm.out_scales[batch]);
    simd::store_codes(CodeType::kInt8, static_cast<uint8_t*>(gemm.out), out_index,
                      simd::encode_lanes(CodeType::kInt8, simd::rounded_lanes(DType::kFloat16, quotients), -128));
  }

  template <DType kType, int kTokens>
  NARROWS_KERNEL void microkernel(int64_t first_token) const {
    const uint16_t* weights[2] = {gemm.weights + gemm.weight_index(batch, row, 0),
                                  gemm.weights + gemm.weight_index(batch, row + kLanes, 0)};
    const int64_t k = gemm.k;
    const int64_t stride = gemm.batches * k;
    const float* tokens = x + first_token * stride + batch * k;
    F32 acc[kTokens][2] = {};
    for (int64_t column = 0; column < k; ++column) {
      const F32 low = simd::load_floats(weights[0], kType, column * GemmF16Params::kPanel);
      const F32 high = simd::load_floats(weights[1], kType, column * GemmF16Params::kPanel);
      NARROWS_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const F32 value = simd::broadcast(tokens[token * stride + column]);
        acc[token][0] = simd::multiply_add(low, value, acc[token][0]);
        acc[token][1] = simd::multiply_add(high, value, acc[token][1]);
      }
    }
    F32 results[2 * kTokens];  // Indexing `acc` in a loop that is not unrolled would keep it out of registers.
    NARROWS_UNROLL
    for (int i = 0; i < 2 * kTokens; ++i) results[i] = acc[i / 2][i % 2];
    for (int i = 0; i < 2 * kTokens; ++i) epilogue(first_token + i / 2, row + i % 2 * kLanes, results[i]);
  }

  /// Runs tiles of kTokens while they fit, and then of half as many.
  template <DType kType, int kTokens = simd::kFloatTileTokens>
  void multiply(int64_t token = 0) const {
    for (; token + kTokens <= gemm.tokens; token += kTokens) microkernel<kType, kTokens>(token);
    if constexpr (kTokens > 1) multiply<kType, kTokens / 2>(token);
  }
};

}  // namespace

template <>
void gemm_f16_from_float<cpu::Isa::NARROWS_ISA>(const Context& context, const GemmF16Params& gemm, const float* x) {
  const int64_t blocks = gemm.n / kBlockN;
  const int64_t grain = ceil_div(kFmasWorthAThread, gemm.tokens * gemm.k * kBlockN);
  for_each_range(context, gemm.batches * blocks, grain, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const NBlock block = {gemm, x, index / blocks, index % blocks * kBlockN};
      gemm.dtype == DType::kBFloat16 ? block.multiply<DType::kBFloat16>() : block.multiply<DType::kFloat16>();
    }
  });
}

}  // namespace narrows
