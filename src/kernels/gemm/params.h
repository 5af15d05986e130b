// What every GEMM kernel receives: out = a · bᵀ, scaled, plus a bias.
#pragma once

#include <cstdint>

#include "formats/packed_matrix.h"

namespace narrows {

struct GemmParams {
  int64_t m = 0;  // Tokens. Each size is at least 1.
  int64_t n = 0;
  int64_t k = 0;

  /// Activations [m, k]: codes of a_type, where int8 includes -128, or floats if a_is_float. The stride is in bytes.
  /// What follows a row's k elements may not be readable. On the GPU, rows start at multiples of 16 bytes, as do those
  /// of b. Where the weights are 16-bit floats too, both operands have out_dtype, and k counts bytes.
  const uint8_t* a = nullptr;
  int64_t a_stride = 0;
  /// Token m and block j of b.block_columns() have the scale a_scale[m * a_scale_stride + j * a_scale_block_stride],
  /// with j = 0 unless b.block_scaled. Block scales on the GPU have a_scale_stride = 1 and start at multiples of 16
  /// bytes.
  const float* a_scale = nullptr;
  int64_t a_scale_stride = 0;
  int64_t a_scale_block_stride = 0;
  /// Null, or one integer z from -128 to 127. Then z · b.row_sums[n] is subtracted from each accumulator, and
  /// the difference may overflow int32.
  const float* a_zero_point = nullptr;

  /// Packed weights may store more than k columns, all zero. The operand of scaled_mm is CodeLayout::kRows on both
  /// devices, with neither padding nor row sums.
  PackedMatrix b;
  /// Whether b is a packed weight, which no queued work can still be writing.
  bool b_is_packed = false;
  /// Whether quantized weights multiply floats of a_dtype, which have no scale. GPU kernels need 16 bits.
  bool a_is_float = false;
  /// Whether `a` holds floats of a_dtype, which the kernel quantizes. See `attach_unquantized`.
  bool quantizes_a = false;
  CodeType a_type = CodeType::kInt8;
  DType a_dtype = DType::kFloat32;

  const void* bias = nullptr;  // Null, or contiguous [n].
  DType bias_dtype = DType::kFloat32;
  void* out = nullptr;  // Contiguous [m, n].
  DType out_dtype = DType::kFloat32;

  /// A hint that only short kernels lie between this GEMM and the ones before and after it, in one PDL chain.
  bool is_chained = false;
  /// A hint that the activations came quantized, probably from a fused kernel that follows another GEMM.
  bool has_quantized_input = false;
  /// Whether a token's result must have the same bits for every m.
  bool batch_invariant = false;

  /// Whether the kernel before it probably takes part in PDL. In an engine, a GEMM that quantizes its own input follows
  /// another library's kernel instead, and so starts with DRAM idle.
  [[nodiscard]] bool is_in_pdl_chain() const { return has_quantized_input || is_chained; }

  /// Null, or a static scheme's input scale, which the zero point follows in a packed weight.
  [[nodiscard]] const float* static_scale() const { return a_zero_point == nullptr ? nullptr : a_zero_point - 1; }

  /// Of one activation.
  [[nodiscard]] NARROWS_INLINE int a_bytes() const {
    if (!a_is_float) return 1;
    return a_dtype == DType::kFloat32 ? 4 : 2;
  }

  /// Without block scales.
  [[nodiscard]] NARROWS_INLINE float token_scale(int64_t token) const {
    return a_is_float ? 1 : a_scale[token * a_scale_stride];
  }

  [[nodiscard]] NARROWS_INLINE float bias_at(int64_t row) const {
    return bias == nullptr ? 0 : load_float(bias, bias_dtype, row);
  }

  /// z · Σ_k b[row, k], which always fits int32.
  [[nodiscard]] NARROWS_INLINE int32_t zero_point_term(int64_t row) const {
    return a_zero_point == nullptr ? 0 : static_cast<int32_t>(*a_zero_point) * b.row_sums[row];
  }

  /// The epilogue: scales an accumulator, adds the bias and stores the result. Block scales are already applied.
  NARROWS_INLINE void finish(int64_t token, int64_t row, float acc) const {
    const float scaled = b.block_scaled ? acc : acc * b.scale_at(row) * token_scale(token);
    store_float(out, out_dtype, token * n + row, scaled + bias_at(row));
  }
};

}  // namespace narrows
