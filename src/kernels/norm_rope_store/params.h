// One fused pass over rows of floats: RMSNorm, RoPE, quantization and a store. Each of the first three is optional.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/row_format.h"

namespace narrows {

/// A pointer to floats whose dtype is known only at run time.
struct Floats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  [[nodiscard]] NARROWS_INLINE float operator[](int64_t index) const { return load_float(data, dtype, index); }

  [[nodiscard]] NARROWS_INLINE Floats from(int64_t index) const {
    return {static_cast<const uint8_t*>(data) + index * float_bytes(dtype), dtype};
  }
};

NARROWS_INLINE float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kBFloat16 ? decode_bfloat16(encode_bfloat16(value)) : decode_float16(encode_float16(value));
}

struct RmsNorm {
  Floats weight;  // Null for no norm.
  Floats bias;    // May be null.
  float eps = 0;
  /// Whether the result is rounded to the input's dtype. RoPE after the norm requires it.
  bool rounds = true;

  [[nodiscard]] NARROWS_INLINE float factor(float sum_of_squares, int64_t columns) const {
#ifdef __CUDA_ARCH__
    return rsqrtf(__fdividef(sum_of_squares, static_cast<float>(columns)) + eps);
#else
    return 1 / sqrtf(sum_of_squares / static_cast<float>(columns) + eps);
#endif
  }
};

/// Where the two elements of each RoPE pair lie. kInterleaved (GPT-J style) pairs columns 2i and 2i + 1, and kNeox
/// pairs columns i and i + width / 2. kInterleavedToNeox reads the first layout and writes the second, and cannot
/// follow a norm.
enum class RopeStyle { kInterleaved, kNeox, kInterleavedToNeox };

/// Rotates the last `width` columns, and rounds them to the input's dtype.
struct Rope {
  int64_t width = 0;
  RopeStyle style = RopeStyle::kInterleaved;
  /// One row for each token. Both tables have the same dtype.
  Floats cos;
  Floats sin;
  int64_t stride = 0;
  /// 0 if both elements of a pair use the same table entry. Otherwise width / 2, the distance to the second's entry.
  int64_t second_offset = 0;
  bool inverse = false;

  /// One element of a rotated pair. The caller negates `sine` for the first. Both products are rounded, with no FMA, so
  /// that the CPU and the GPU give the same bits.
  static NARROWS_INLINE float rotate(float own, float other, float cosine, float sine) {
#ifdef __CUDA_ARCH__
    return __fadd_rn(__fmul_rn(own, cosine), __fmul_rn(other, sine));
#else
    return own * cosine + other * sine;
#endif
  }

  [[nodiscard]] NARROWS_INLINE float sign(bool second) const { return second != inverse ? 1 : -1; }
};

/// The vectorized kernels process a row in fragments of this many columns.
inline constexpr int kFragmentColumns = 16;

struct NormRopeStoreParams {
  static constexpr int kMaxColumns = 8192;
  static constexpr int kMaxRotated = 1024;

  /// [tokens, heads, columns], with strides in elements.
  Floats input;
  int64_t tokens = 0;
  int64_t heads = 1;
  int64_t columns = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  RmsNorm norm;
  /// Null, or a second output: contiguous rows of the input's dtype, which receive the result of the norm.
  void* normalized = nullptr;
  Rope rope;

  RowFormat format;
  /// Each token's cache slot. If `slots.data` is null, a row is stored at (token, head).
  Slots slots;

  [[nodiscard]] NARROWS_INLINE int64_t rows() const { return tokens * heads; }

  [[nodiscard]] NARROWS_INLINE Floats row(int64_t token, int64_t head) const {
    return input.from(token * token_stride + head * head_stride);
  }
};

}  // namespace narrows
