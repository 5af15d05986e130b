#include "cpu/vector_rows.h"
#include "ops/decoder/router.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;

/// Past the last expert, the tile repeats it.
template <DType kType>
void multiply(const RouterGemm gemm, int64_t token, int64_t first_expert) {
  F32 acc[kRouterTileExperts] = {};
  simd::for_each_vector(
      gemm.width, [&](int64_t first, int64_t count) __attribute__((always_inline)) {
        const F32 x = simd::load_some_floats(gemm.x, DType::kFloat32, token * gemm.width + first, count);
        NARROWS_UNROLL for (int i = 0; i < kRouterTileExperts; ++i) {
          const int64_t start = smaller(first_expert + i, gemm.experts - 1) * gemm.width;
          acc[i] = simd::multiply_add(x, simd::load_some_floats(gemm.weight, kType, start + first, count), acc[i]);
        }
      });
  for (int64_t i = 0; i < smaller(kRouterTileExperts, gemm.experts - first_expert); ++i) {
    float sum = 0;
    for (int lane = 0; lane < simd::kLanes; ++lane) sum += acc[i][lane];
    gemm.logits[token * gemm.experts + first_expert + i] = sum;
  }
}

}  // namespace

template <>
void router_logits_cpu<cpu::Isa::NARROWS_ISA>(const RouterGemm& gemm, int64_t token, int64_t first_expert) {
  if (gemm.weight_dtype == DType::kFloat32) return multiply<DType::kFloat32>(gemm, token, first_expert);
  if (gemm.weight_dtype == DType::kBFloat16) return multiply<DType::kBFloat16>(gemm, token, first_expert);
  multiply<DType::kFloat16>(gemm, token, first_expert);
}

}  // namespace narrows
