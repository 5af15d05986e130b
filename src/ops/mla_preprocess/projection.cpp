#include "ops/mla_preprocess/projection.h"

#include "kernels/gemm/operands.h"
#include "ops/mla_preprocess/checks.h"

namespace narrows {

Projection::Projection(const DeviceCall& call, const GemmF16Params& gemm,
                       const std::optional<QuantizedWeight>& quantized, const float* one)
    : call_(call), gemm_(gemm), one_(one), result_(call.scratch(gemm.dtype, {gemm.tokens, gemm.n})) {
  gemm_.x_width = gemm.k;
  gemm_.layout = projection_layout(call);
  gemm_.out = result_.data;
  gemm_.out_width = gemm.n;
  if (quantized) params_ = describe_gemm(*quantized, gemm.tokens);
  params_.is_chained = true;
  params_.bias = gemm.bias;
  params_.out = result_.data;
  params_.a_dtype = params_.out_dtype = gemm.dtype;
  if (!quantized) return;
  kernel_ = &select_inner_gemm(kMlaPreprocess, call, params_);
  through_float16_ = params_.b.type == CodeType::kInt8;
}

RowFormat Projection::allocate_input() {
  if (!quantizes_input()) {
    input_ = call_.scratch(gemm_.dtype, {gemm_.tokens, gemm_.k});
    use_input(input_.data);
    return float_rows(input_);
  }
  const CodeBuffer buffer = allocate_activations(call_, params_);
  input_ = buffer.codes;
  return {.coded = params_.k,
          .group_size = params_.b.block_scaled ? params_.b.block_columns() : params_.k,
          .rule = {params_.a_type},
          .static_scale = params_.static_scale(),
          .through_float16 = through_float16_,
          .codes = plane_of(buffer.codes),
          .scales = {static_cast<uint8_t*>(buffer.floats.data), size_of(DType::kFloat32)},
          .floats = {},
          .scale_stride = params_.a_scale_block_stride * size_of(DType::kFloat32)};
}

void Projection::run() {
  if (params_.a_is_float) {
    params_.a = static_cast<const uint8_t*>(gemm_.x);
    params_.a_stride = gemm_.k * size_of(gemm_.dtype);
  }
  if (kernel_ != nullptr) return kernel_->run(call_, params_);
  if (wants_reference(call_)) return gemm_f16_reference(call_, gemm_);
  if (!call_.on_gpu()) return gemm_f16_cpu(call_, gemm_);
  set_plain_operands(params_, std::nullopt);
  params_.m = gemm_.tokens;
  params_.n = gemm_.n;
  params_.k = params_.a_stride = params_.b.row_bytes = gemm_.k * size_of(gemm_.dtype);
  params_.a = static_cast<const uint8_t*>(gemm_.x);
  params_.a_scale = params_.b.scale = one_;
  params_.b.codes = reinterpret_cast<const uint8_t*>(gemm_.weights);
  params_.b_is_packed = true;
  select_inner_gemm(kMlaPreprocess, call_, params_).run(call_, params_);
}

}  // namespace narrows
