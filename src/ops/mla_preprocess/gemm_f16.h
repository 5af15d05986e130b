// GEMMs on bfloat16 or float16 operands: the unquantized projections, and each head's weight absorption.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/params.h"
#include "runtime/device_call.h"

namespace narrows {

/// How the weights are packed.
enum class F16Layout {
  /// [batches, n, k], for the GPU's projections.
  kRows,
  /// The same, but row 8q + 2j + e of every 32 is stored as row 8j + 2q + e, so that a thread's MMA accumulators are
  /// eight consecutive outputs. For W_UK on the GPU.
  kShuffledRows,
  /// [batches, n / 16, k, 16], for the CPU.
  kPanels,
};

inline F16Layout projection_layout(const DeviceCall& call) {
  return call.on_gpu() ? F16Layout::kRows : F16Layout::kPanels;
}
inline F16Layout key_layout(const DeviceCall& call) {
  return call.on_gpu() ? F16Layout::kShuffledRows : F16Layout::kPanels;
}

/// out[token, batch, row] = Σ_k x[token, batch, k] · weights[batch, row, k] + bias[row], rounded to `dtype`.
struct GemmF16Params {
  static constexpr int64_t kPanel = 16;

  int64_t tokens = 0;
  int64_t batches = 1;
  int64_t n = 0;  // Both are multiples of 32.
  int64_t k = 0;
  DType dtype = DType::kBFloat16;

  /// [tokens, batches, x_width], of which the first k columns are read. Aligned to 16 bytes.
  const void* x = nullptr;
  int64_t x_width = 0;
  const uint16_t* weights = nullptr;
  F16Layout layout = F16Layout::kRows;
  const float* bias = nullptr;  // May be null.

  /// [tokens, batches, out_width], of which the first n columns are written.
  void* out = nullptr;
  int64_t out_width = 0;
  /// Null, or a scale for each batch. Then `out` holds the int8 codes of the rounded results.
  const float* out_scales = nullptr;

  [[nodiscard]] NARROWS_INLINE int64_t weight_index(int64_t batch, int64_t row, int64_t column) const {
    const int64_t flat_row = batch * n + row;
    if (layout == F16Layout::kPanels) return (flat_row / kPanel * k + column) * kPanel + flat_row % kPanel;
    const int64_t shuffled = (flat_row & ~int64_t{0b11110}) | (flat_row & 0b110) << 2 | (flat_row & 0b11000) >> 2;
    return (layout == F16Layout::kRows ? flat_row : shuffled) * k + column;
  }
};

/// Copies `weights`, [batches, n, k] with any strides, to `to` in that layout.
void pack_f16_weights(const DeviceCall& call, const Tensor& weights, F16Layout layout, void* to);

void gemm_f16_reference(const DeviceCall& call, const GemmF16Params& gemm);
void gemm_f16_cpu(const DeviceCall& call, const GemmF16Params& gemm);

/// `x` is gemm.x converted to float32 [tokens, batches, k].
template <cpu::Isa kIsa>
void gemm_f16_from_float(const Context& context, const GemmF16Params& gemm, const float* x);

/// For F16Layout::kShuffledRows with no bias. The same kernel runs `rope_store`, which has no norm and no quantization,
/// rotates all its columns, and writes them in the NeoX layout.
void absorb_cuda(const DeviceCall& call, const GemmF16Params& gemm, const NormRopeStoreParams& rope_store);
void absorb_sm90(const DeviceCall& call, const GemmF16Params& gemm, const NormRopeStoreParams& rope_store);

/// Reads only the sizes in `gemm`.
std::string_view absorb_sm90_unsupported_reason(const GemmF16Params& gemm);

}  // namespace narrows
