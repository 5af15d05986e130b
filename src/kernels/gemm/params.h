// What every matrix-product kernel receives: out = a · bᵀ, scaled, plus a bias.
#pragma once

#include <cstdint>

#include "formats/packed_matrix.h"

namespace narrows {

/// The arithmetic of a product, which follows from its weights.
enum class GemmKind {
  kInt8,
  /// Four-bit weights per channel or with integer group scales. They expand to int8, under one int32 sum.
  kInt4,
  /// Four-bit weights with float group scales: an int32 sum for each group.
  kInt4FloatGroups,
  kFp8,
  kFp8Block,
  /// bfloat16 or float16, which only kSm90Gemm multiplies.
  kHalves,
};

struct GemmParams {
  int64_t m = 0;  // Tokens. Each size is at least 1.
  int64_t n = 0;
  int64_t k = 0;

  /// Activation codes [m, k]: E4M3 if the weights are, and otherwise int8, -128 included. What follows a row's k codes
  /// may not be readable. On the GPU, rows start at multiples of 16 bytes, as do those of b.
  const uint8_t* a = nullptr;
  int64_t a_stride = 0;
  /// Token m and block j of 128 columns have the scale a_scale[m * a_scale_stride + j * a_scale_block_stride], with
  /// j = 0 unless b.block_scaled. Block scales on the GPU have a_scale_stride = 1 and start at multiples of 16 bytes.
  const float* a_scale = nullptr;
  int64_t a_scale_stride = 0;
  int64_t a_scale_block_stride = 0;
  /// Null, or one integer z from -128 to 127. Then z · b.row_sums[n] is taken from each sum, which may pass int32.
  const float* a_zero_point = nullptr;

  /// Packed weights may store more than k columns, all zero. The operand of scaled_mm is CodeLayout::kRows on both
  /// devices, with neither padding nor row sums.
  PackedMatrix b;
  /// Whether b is a packed weight, which no queued work can still be writing.
  bool b_is_packed = false;

  const void* bias = nullptr;  // Null, or contiguous [n].
  DType bias_dtype = DType::kFloat32;
  void* out = nullptr;  // Contiguous [m, n].
  DType out_dtype = DType::kFloat32;

  /// Whether a and b hold floats of the 16-bit out_dtype instead of codes. Then k counts their bytes.
  bool has_halves = false;
  /// A hint that only short kernels lie between this product and the ones before and after it.
  bool is_chained = false;

  [[nodiscard]] NARROWS_INLINE GemmKind kind() const {
    if (has_halves) return GemmKind::kHalves;
    if (b.type == CodeType::kFp8) return b.block_scaled ? GemmKind::kFp8Block : GemmKind::kFp8;
    if (b.type == CodeType::kInt8) return GemmKind::kInt8;
    return b.group_scales == GroupScales::kFloat ? GemmKind::kInt4FloatGroups : GemmKind::kInt4;
  }

  [[nodiscard]] NARROWS_INLINE CodeType a_type() const { return b.type == CodeType::kFp8 ? b.type : CodeType::kInt8; }

  [[nodiscard]] NARROWS_INLINE float bias_at(int64_t row) const {
    return bias == nullptr ? 0 : load_float(bias, bias_dtype, row);
  }

  /// z · Σ_k b[row, k], which always fits int32.
  [[nodiscard]] NARROWS_INLINE int32_t zero_point_term(int64_t row) const {
    return a_zero_point == nullptr ? 0 : static_cast<int32_t>(*a_zero_point) * b.row_sums[row];
  }

  /// Scales a finished sum, adds the bias and stores the result. Block scales are already in the sum.
  NARROWS_INLINE void finish(int64_t token, int64_t row, float sum) const {
    const float scaled = b.block_scaled ? sum : sum * b.scale_at(row) * a_scale[token * a_scale_stride];
    store_float(out, out_dtype, token * n + row, scaled + bias_at(row));
  }
};

}  // namespace narrows
