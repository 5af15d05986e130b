// One of the two projections of a call. To the other stages, its scheme is only the RowFormat of its input.
#pragma once

#include <optional>

#include "kernels/gemm/kernels.h"
#include "narrows/weight.h"
#include "ops/mla_preprocess/gemm_f16.h"

namespace narrows {

class Projection {
 public:
  /// `gemm` has its sizes, dtype and bias, and its weights unless they are `quantized`. `one` points to a 1.0 on the
  /// device. Throws if the context's back end cannot serve the GEMM.
  Projection(const DeviceCall& call, const GemmF16Params& gemm, const std::optional<QuantizedWeight>& quantized,
             const float* one);

  [[nodiscard]] bool quantizes_input() const { return kernel_ != nullptr && !params_.a_is_float; }

  /// Allocates the input, for norm_rope_store to write.
  RowFormat allocate_input();
  /// The alternative unless quantizes_input(): contiguous floats, aligned to 16 bytes.
  void use_input(const void* x) { gemm_.x = x; }

  void run();

  /// Contiguous [tokens, n].
  [[nodiscard]] const Tensor& result() const { return result_; }

 private:
  const DeviceCall& call_;
  GemmF16Params gemm_;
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
