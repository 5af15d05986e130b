// What the kernels of rms_norm_quantize and gated_quantize receive.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/activation.h"
#include "cpu/dispatch.h"
#include "narrows/detail/weight_prefetch.h"
#include "narrows/fused_quantize.h"
#include "narrows/quantize.h"
#include "runtime/device_call.h"

namespace narrows {

/// The floats that are quantized. Inputs have this type too, and contiguous rows with strides in elements.
struct FloatResult {
  int64_t rows = 0;  // Each size is at least 1.
  int64_t columns = 0;
  DType dtype = DType::kFloat32;
  /// Contiguous [rows, columns]. The CUDA kernel takes null, and then keeps them in registers.
  void* data = nullptr;
};

struct NormParams {
  FloatResult y;
  const void* x = nullptr;
  int64_t x_stride = 0;
  /// Both null, or neither. The second is contiguous.
  const void* residual = nullptr;
  void* residual_out = nullptr;
  int64_t residual_stride = 0;
  const void* weight = nullptr;
  DType weight_dtype = DType::kFloat32;
  float eps = 0;
  float weight_offset = 0;
};

struct GatedParams {
  FloatResult y;
  const void* gate_up = nullptr;
  int64_t stride = 0;
  GatedActivation activation;
};

template <class Params>
struct FusedQuantizeProblem {
  Params params;
  const QuantizedOutput& out;
  CodeFormat format;
  detail::WeightPrefetch prefetch;
};

/// These write one row of `y`.
template <cpu::Isa kIsa>
void compute_row_cpu(const NormParams& params, int64_t row);
template <cpu::Isa kIsa>
void compute_row_cpu(const GatedParams& params, int64_t row);

template <class Params>
std::string_view fused_quantize_cuda_unsupported_reason(const DeviceCall& call,
                                                        const FusedQuantizeProblem<Params>& problem);
template <class Params>
void fused_quantize_cuda(const DeviceCall& call, const FusedQuantizeProblem<Params>& problem);

}  // namespace narrows
