#include "ops/mla_preprocess/gemm_f16.h"

#include "kernels/norm_rope_store/kernels.h"
#include "ops/mla_preprocess/checks.h"
#include "ops/mla_preprocess/reference.h"

namespace narrows {

void pack_f16_weights(const DeviceCall& call, const Tensor& weights, F16Layout layout, void* to) {
  const int64_t batches = weights.shape[0];
  const int64_t n = weights.shape[1];
  const int64_t k = weights.shape[2];
  const int64_t batch = weights.strides[0];
  const int64_t row = weights.strides[1];
  const int64_t column = weights.strides[2];
  Tensor from = weights;
  if (layout == F16Layout::kPanels) {
    from.shape = {batches, n / GemmF16Params::kPanel, k, GemmF16Params::kPanel};
    from.strides = {batch, GemmF16Params::kPanel * row, column, row};
  } else if (layout == F16Layout::kShuffledRows) {
    from.shape = {batches, n / 32, 4, 4, 2, k};
    from.strides = {batch, 32 * row, 2 * row, 8 * row, row, column};
  }
  call.copy(from, Tensor::contiguous(to, from.dtype, from.shape, from.device));
}

void gemm_f16_reference(const DeviceCall& call, const GemmF16Params& gemm) {
  call.for_each_index(gemm.tokens * gemm.batches * gemm.n, gemm.k, ReferenceGemmF16{gemm});
}

void gemm_f16_cpu(const DeviceCall& call, const GemmF16Params& gemm) {
  const Tensor x_float = call.scratch(DType::kFloat32, {gemm.tokens * gemm.batches, gemm.k});
  NormRopeStoreParams convert;
  convert.input = {gemm.x, gemm.dtype};
  convert.tokens = x_float.shape[0];
  convert.columns = gemm.k;
  convert.token_stride = gemm.x_width;
  convert.format = float_rows(x_float);
  norm_rope_store(kMlaPreprocess, call, convert);
  cpu::with_current_isa([&](auto isa) {
    gemm_f16_from_float<decltype(isa)::value>(call.context(), gemm, static_cast<const float*>(x_float.data));
  });
}

}  // namespace narrows
