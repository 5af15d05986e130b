// One of the two projections in one call. Its mode is only the format in which it wants its input.
#pragma once

#include <optional>

#include "kernels/gemm/kernels.h"
#include "narrows/weight.h"
#include "ops/mla_preprocess/product.h"

namespace narrows {

class Projection {
 public:
  /// `product` has its sizes, type and bias, and its weights unless they are `quantized`. `one` points to the number 1
  /// on the device. Throws if the context's back end cannot serve the product.
  Projection(const DeviceCall& call, const FloatProduct& product, const std::optional<QuantizedWeight>& quantized,
             const float* one);

  [[nodiscard]] bool is_quantized() const { return kernel_ != nullptr; }

  /// Allocates the input, for a row job to write.
  RowFormat allocate_input();
  /// Instead, for a projection that is not quantized: contiguous floats that start at a multiple of 16 bytes.
  void use_input(const void* x) { product_.x = x; }

  void run();

  /// Contiguous [tokens, n].
  [[nodiscard]] const Tensor& result() const { return result_; }

 private:
  const DeviceCall& call_;
  FloatProduct product_;
  const float* one_;
  GemmParams params_;
  const GemmKernel* kernel_ = nullptr;
  bool through_float16_ = false;
  Tensor input_;
  Tensor result_;
};

inline bool wants_reference(const DeviceCall& call) {
  return wanted_gemm_backend(call.context()) == GemmBackend::kReference;
}

}  // namespace narrows
