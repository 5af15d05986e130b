#include "kernels/gemm/cpu/gemm.h"

#include "core/parallel.h"
#include "cpu/vector_formats.h"
#include "kernels/gemm/cpu/driver.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::kLanes;

/// GemmParams::finish for the rows of one N block, with the same roundings.
class Epilogue {
 public:
  Epilogue(const GemmParams& params, const simd::NBlock& n_block)
      : params_(params), first_row_(n_block.first_row), vectors_(n_block.rows / kLanes), rows_(n_block.rows) {
    for (int64_t v = 0; v < vectors_; ++v) {
      const int64_t row = first_row_ + v * kLanes;
      scales_[v] = row_scales(row);
      if (params.bias != nullptr) bias_[v] = simd::load_floats(params.bias, params.bias_dtype, row);
    }
  }

  void operator()(int64_t token, const simd::NBlockAccumulators& acc) const {
    const float token_scale = params_.b.block_scaled ? 1 : params_.token_scale(token);
    for (int64_t v = 0; v < vectors_; ++v) {
      simd::store_floats(params_.out, params_.out_dtype, token * params_.n + first_row_ + v * kLanes,
                         acc[v] * scales_[v] * token_scale + bias_[v]);
    }
    for (int64_t row = vectors_ * kLanes; row < rows_; ++row) {
      params_.finish(token, first_row_ + row, acc[row / kLanes][row % kLanes]);
    }
  }

 private:
  [[nodiscard]] simd::F32 row_scales(int64_t row) const {
    const PackedMatrix& b = params_.b;
    if (b.block_scaled) return simd::broadcast(1.0F);
    return b.scale_row_stride == 0 ? simd::broadcast(*b.scale) : simd::load<simd::F32>(b.scale + row);
  }

  simd::NBlockAccumulators scales_ = {};
  simd::NBlockAccumulators bias_ = {};
  const GemmParams& params_;
  int64_t first_row_;
  int64_t vectors_;  // Those whose rows all exist.
  int64_t rows_;
};

simd::Activations activations(const GemmParams& params) {
  return {.codes = params.a,
          .stride = params.a_stride,
          .tokens = params.m,
          .k = params.k,
          .is_float = params.a_is_float,
          .dtype = params.a_dtype,
          .zero_point = params.a_zero_point == nullptr ? 0 : static_cast<int32_t>(*params.a_zero_point),
          .block_scale = params.a_scale,
          .scale_token_stride = params.a_scale_stride,
          .scale_block_stride = params.a_scale_block_stride};
}

/// Calls body(driver, its index, the offset of its prepared tiles) for each GEMM.
template <class Body>
void for_each_gemm(CpuGemms gemms, const Body& body) {
  int64_t offset = 0;
  for (int64_t index = 0; index < gemms.count; ++index) {
    const GemmParams& params = gemms.list[index];
    simd::with_driver(activations(params), params.b, params.n, [&](const auto& driver) {
      body(driver, index, offset);
      offset += driver.prepared_bytes();
    });
  }
}

/// Tiles are numbered through all the GEMMs.
void prepare_tiles(CpuGemms gemms, int64_t first, int64_t last, uint8_t* scratch) {
  for_each_gemm(gemms, [&](const auto& driver, int64_t /*index*/, int64_t offset) {
    driver.prepare(larger<int64_t>(first, 0), smaller(last, driver.tiles()), scratch + offset);
    first -= driver.tiles();
    last -= driver.tiles();
  });
}

/// A worker takes a part of every GEMM, which balances any mix of sizes. The parts rotate, as they may be unequal.
void run_worker(CpuGemms gemms, const CpuGemmPlan& plan, int64_t worker, uint8_t* scratch) {
  uint8_t* own = scratch + plan.prepared_bytes + worker * plan.worker_bytes;
  for_each_gemm(gemms, [&](const auto& driver, int64_t index, int64_t offset) {
    const int64_t part = (worker + index) % plan.workers;
    driver.run(part * driver.tasks() / plan.workers, (part + 1) * driver.tasks() / plan.workers, scratch + offset, own,
               [&](const simd::NBlock& n_block) { return Epilogue(gemms.list[index], n_block); });
  });
}

}  // namespace

template <>
bool has_microkernel<cpu::Isa::NARROWS_ISA>(WeightFormat format) {
  bool found = false;
  with_format(format, [&](auto tag) { found = simd::HasMicrokernel<decltype(tag)::value>; });
  return found;
}

template <>
CpuGemmPlan plan_cpu_gemm<cpu::Isa::NARROWS_ISA>(const Context& context, CpuGemms gemms) {
  constexpr double kMultipliesWorthAThread = 32768;
  CpuGemmPlan plan;
  int64_t tasks = 0;
  double wanted = 0;
  for_each_gemm(gemms, [&](const auto& driver, int64_t index, int64_t offset) {
    const GemmParams& params = gemms.list[index];
    plan.tiles += driver.tiles();
    plan.prepared_bytes = offset + driver.prepared_bytes();
    plan.worker_bytes = larger(plan.worker_bytes, driver.worker_bytes());
    tasks += driver.tasks();
    wanted += static_cast<double>(params.n * params.k) * static_cast<double>(params.m) / kMultipliesWorthAThread;
  });
  plan.workers = static_cast<int64_t>(
      clamped<double>(wanted, 1, static_cast<double>(smaller<int64_t>(num_threads(context), tasks))));
  return plan;
}

template <>
void run_cpu_gemm<cpu::Isa::NARROWS_ISA>(const Context& context, CpuGemms gemms, const CpuGemmPlan& plan,
                                         uint8_t* scratch) {
  constexpr int64_t kTileColumnsWorthAThread = 8192;
  for_each_range(context, plan.tiles, ceil_div(kTileColumnsWorthAThread, gemms.list->k),
                 [&](int64_t first, int64_t last) { prepare_tiles(gemms, first, last, scratch); });
  for_each_range(context, plan.workers, 1, [&](int64_t first, int64_t last) {
    for (int64_t worker = first; worker < last; ++worker) run_worker(gemms, plan, worker, scratch);
  });
}

}  // namespace narrows
