#include "ops/mla_preprocess/projection.h"

#include "kernels/gemm/operands.h"
#include "ops/mla_preprocess/checks.h"

namespace narrows {

Projection::Projection(const DeviceCall& call, const FloatProduct& product,
                       const std::optional<QuantizedWeight>& quantized, const float* one)
    : call_(call), product_(product), one_(one), result_(call.scratch(product.dtype, {product.tokens, product.n})) {
  product_.x_width = product.k;
  product_.layout = projection_layout(call);
  product_.out = result_.data;
  product_.out_width = product.n;
  if (quantized) params_ = describe_product(*quantized, product.tokens);
  params_.is_chained = true;
  params_.bias = product.bias;
  params_.out = result_.data;
  params_.out_dtype = product.dtype;
  if (!quantized) return;
  kernel_ = &select_gemm(kMlaPreprocess, call, params_);
  through_float16_ = params_.kind() == GemmKind::kInt8;
}

RowFormat Projection::allocate_input() {
  if (!is_quantized()) {
    input_ = call_.scratch(product_.dtype, {product_.tokens, product_.k});
    use_input(input_.data);
    return float_rows(input_);
  }
  const CodeBuffer buffer = allocate_activations(call_, params_);
  input_ = buffer.codes;
  return {.coded = params_.k,
          .group_size = params_.b.block_scaled ? kScaleBlock : params_.k,
          .rule = {params_.a_type()},
          .given = params_.a_zero_point == nullptr ? nullptr : params_.a_scale,
          .through_float16 = through_float16_,
          .codes = plane_of(buffer.codes),
          .scales = {static_cast<uint8_t*>(buffer.floats.data), size_of(DType::kFloat32)},
          .floats = {},
          .scale_stride = params_.a_scale_block_stride * size_of(DType::kFloat32)};
}

void Projection::run() {
  if (is_quantized()) return kernel_->run(call_, params_);
  if (wants_reference(call_)) return multiply_reference(call_, product_);
  if (!call_.on_gpu()) return multiply_on_cpu(call_, product_);
  params_.has_halves = true;
  params_.m = product_.tokens;
  params_.n = product_.n;
  params_.k = params_.a_stride = params_.b.row_bytes = product_.k * size_of(product_.dtype);
  params_.a = static_cast<const uint8_t*>(product_.x);
  params_.a_scale = params_.b.scale = one_;
  params_.b.codes = reinterpret_cast<const uint8_t*>(product_.weights);
  params_.b_is_packed = true;
  if constexpr (kBuiltWithCuda) kSm90Gemm.run(call_, params_);
}

}  // namespace narrows
