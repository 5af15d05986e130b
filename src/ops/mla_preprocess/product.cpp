#include "ops/mla_preprocess/product.h"

#include "kernels/norm_rope_store/run.h"

namespace narrows {

void pack_floats(const DeviceCall& call, const Tensor& weights, FloatLayout layout, void* to) {
  const int64_t batches = weights.shape[0];
  const int64_t n = weights.shape[1];
  const int64_t k = weights.shape[2];
  const int64_t batch = weights.strides[0];
  const int64_t row = weights.strides[1];
  const int64_t column = weights.strides[2];
  Tensor from = weights;
  if (layout == FloatLayout::kPanels) {
    from.shape = {batches, n / FloatProduct::kPanel, k, FloatProduct::kPanel};
    from.strides = {batch, FloatProduct::kPanel * row, column, row};
  } else if (layout == FloatLayout::kShuffledRows) {
    from.shape = {batches, n / 32, 4, 4, 2, k};
    from.strides = {batch, 32 * row, 2 * row, 8 * row, row, column};
  }
  call.copy(from, Tensor::contiguous(to, from.dtype, from.shape, from.device));
}

void multiply_reference(const DeviceCall& call, const FloatProduct& product) {
  call.for_each_index(product.tokens * product.batches * product.n, product.k, ReferenceProduct{product});
}

void multiply_on_cpu(const DeviceCall& call, const FloatProduct& product) {
  const Tensor widened = call.scratch(DType::kFloat32, {product.tokens * product.batches, product.k});
  RowJob widening;
  widening.input = {product.x, product.dtype};
  widening.tokens = widened.shape[0];
  widening.columns = product.k;
  widening.token_stride = product.x_width;
  widening.format = float_rows(widened);
  run_rows(call, widening);
  cpu::with_current_isa([&](auto isa) {
    multiply_widened<decltype(isa)::value>(call.context(), product, static_cast<const float*>(widened.data));
  });
}

}  // namespace narrows
