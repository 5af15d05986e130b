#include "gemm/cpu/gemm.h"

#include "cpu/gemm/driver.h"
#include "cpu/vector_formats.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::kLanes;

/// GemmParams::finish for the rows of one strip, with the same roundings.
class StripOutput {
 public:
  StripOutput(const GemmParams& params, const simd::Strip& strip)
      : params_(params), first_row_(strip.first_row), vectors_(strip.rows / kLanes), rows_(strip.rows) {
    for (int64_t v = 0; v < vectors_; ++v) {
      const int64_t row = first_row_ + v * kLanes;
      scales_[v] = row_scales(row);
      if (params.bias != nullptr) bias_[v] = simd::load_floats(params.bias, params.bias_dtype, row);
    }
  }

  void operator()(int64_t token, const simd::StripSums& sums) const {
    const float token_scale = params_.b.block_scaled ? 1 : params_.a_scale[token * params_.a_scale_stride];
    for (int64_t v = 0; v < vectors_; ++v) {
      simd::store_floats(params_.out, params_.out_dtype, token * params_.n + first_row_ + v * kLanes,
                         sums[v] * scales_[v] * token_scale + bias_[v]);
    }
    for (int64_t row = vectors_ * kLanes; row < rows_; ++row) {
      params_.finish(token, first_row_ + row, sums[row / kLanes][row % kLanes]);
    }
  }

 private:
  [[nodiscard]] simd::F32 row_scales(int64_t row) const {
    const PackedMatrix& b = params_.b;
    if (b.block_scaled) return simd::broadcast(1.0F);
    return b.scale_row_stride == 0 ? simd::broadcast(*b.scale) : simd::load<simd::F32>(b.scale + row);
  }

  simd::StripSums scales_ = {};
  simd::StripSums bias_ = {};
  const GemmParams& params_;
  int64_t first_row_;
  int64_t vectors_;  // Those whose rows all exist.
  int64_t rows_;
};

simd::Activations activations(const GemmParams& params, int32_t zero_point) {
  return {.codes = params.a,
          .stride = params.a_stride,
          .tokens = params.m,
          .depth = params.k,
          .zero_point = zero_point,
          .block_scale = params.a_scale,
          .scale_token_stride = params.a_scale_stride,
          .scale_block_stride = params.a_scale_block_stride};
}

}  // namespace

template <>
CpuGemmPlan plan_cpu_gemm<cpu::Isa::NARROWS_ISA>(const Context& context, const GemmParams& params) {
  return simd::with_product(activations(params, 0), params.b, params.n, [&](const auto& product) {
    const int64_t workers = product.workers(context);
    return CpuGemmPlan{workers, product.scratch_bytes(workers)};
  });
}

template <>
void run_cpu_gemm<cpu::Isa::NARROWS_ISA>(const Context& context, const GemmParams& params, const CpuGemmPlan& plan,
                                         uint8_t* scratch) {
  const int32_t zero_point = params.a_zero_point == nullptr ? 0 : static_cast<int32_t>(*params.a_zero_point);
  simd::with_product(activations(params, zero_point), params.b, params.n, [&](const auto& product) {
    product.run(context, plan.workers, scratch, [&](const simd::Strip& strip) { return StripOutput(params, strip); });
  });
}

}  // namespace narrows
