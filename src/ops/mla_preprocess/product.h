// Products of 16-bit floats: the unquantized projections, and the key rows that each head folds into its query.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/job.h"
#include "runtime/device_call.h"

namespace narrows {

enum class FloatLayout {
  /// [batches, n, k]: the GPU's projections.
  kRows,
  /// The same, but row 8q + 2j + e of each 32 is stored as number 8j + 2q + e. Then the sums that WGMMA gives a thread
  /// are eight neighbouring results: the GPU's key rows.
  kShuffledRows,
  /// [batches, n / 16, k, 16]: the CPU's.
  kPanels,
};

inline FloatLayout projection_layout(const DeviceCall& call) {
  return call.on_gpu() ? FloatLayout::kRows : FloatLayout::kPanels;
}
inline FloatLayout key_layout(const DeviceCall& call) {
  return call.on_gpu() ? FloatLayout::kShuffledRows : FloatLayout::kPanels;
}

/// out[token, batch, row] = Σ_k x[token, batch, k] · weights[batch, row, k] + bias[row], rounded to `dtype`.
struct FloatProduct {
  static constexpr int64_t kPanel = 16;

  int64_t tokens = 0;
  int64_t batches = 1;
  int64_t n = 0;  // Both are multiples of 32.
  int64_t k = 0;
  DType dtype = DType::kBFloat16;

  /// [tokens, batches, x_width], of which the first k columns count. It starts at a multiple of 16 bytes.
  const void* x = nullptr;
  int64_t x_width = 0;
  const uint16_t* weights = nullptr;
  FloatLayout layout = FloatLayout::kRows;
  const float* bias = nullptr;  // May be null.

  /// [tokens, batches, out_width], of which the first n columns are written.
  void* out = nullptr;
  int64_t out_width = 0;
  /// Null, or a scale for each batch. Then `out` holds the int8 codes of the rounded results.
  const float* out_scales = nullptr;

  [[nodiscard]] NARROWS_INLINE int64_t weight_index(int64_t batch, int64_t row, int64_t column) const {
    const int64_t line = batch * n + row;
    if (layout == FloatLayout::kPanels) return (line / kPanel * k + column) * kPanel + line % kPanel;
    const int64_t shuffled = (line & ~int64_t{0b11110}) | (line & 0b110) << 2 | (line & 0b11000) >> 2;
    return (layout == FloatLayout::kRows ? line : shuffled) * k + column;
  }
};

/// Copies `weights`, [batches, n, k] with any strides, to `to` in that layout.
void pack_floats(const DeviceCall& call, const Tensor& weights, FloatLayout layout, void* to);

/// The definition, a result at a time.
struct ReferenceProduct {
  FloatProduct product;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t line = index / product.n;
    const int64_t batch = line % product.batches;
    const int64_t row = index % product.n;
    double sum = product.bias == nullptr ? 0 : product.bias[row];
    for (int64_t column = 0; column < product.k; ++column) {
      sum += static_cast<double>(load_float(product.x, product.dtype, line * product.x_width + column)) *
             load_float(product.weights, product.dtype, product.weight_index(batch, row, column));
    }
    const int64_t place = line * product.out_width + row;
    if (product.out_scales == nullptr) return store_float(product.out, product.dtype, place, static_cast<float>(sum));
    const float quotient = rounded_to(product.dtype, static_cast<float>(sum)) * (1 / product.out_scales[batch]);
    static_cast<uint8_t*>(product.out)[place] = encode(CodeType::kInt8, rounded_to(DType::kFloat16, quotient), -128);
  }
};

void multiply_reference(const DeviceCall& call, const FloatProduct& product);
void multiply_on_cpu(const DeviceCall& call, const FloatProduct& product);

/// `x` is the product's, as float32 [tokens, batches, k].
template <cpu::Isa kIsa>
void multiply_widened(const Context& context, const FloatProduct& product, const float* x);

/// For FloatLayout::kShuffledRows with no bias. The same kernel does `rotation`, a job with neither norm nor codes that
/// turns all its columns into halves.
bool sm90_can_absorb(const FloatProduct& product);
void absorb_sm90(const DeviceCall& call, const FloatProduct& product, const RowJob& rotation);

}  // namespace narrows
