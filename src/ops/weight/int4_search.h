// Quantizes weights to int4 by searching each group's scale. Both devices give the same bits.
#pragma once

#include <cstdint>

#include "formats/floats.h"

namespace narrows {

/// Group scales are the integers from 1 to this, so that any code times its group scale fits int8. None is negative,
/// although that would lower the error, because other programs' kernels take them for unsigned.
inline constexpr int kMaxInt4GroupScale = 16;

/// Never part of an FMA.
NARROWS_INLINE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

struct FloatRows {
  const void* data;
  DType dtype;
  int64_t stride;
  int64_t columns;

  [[nodiscard]] NARROWS_INLINE float at(int64_t n, int64_t k) const { return load_float(data, dtype, n * stride + k); }
};

/// Call n gives row n the smallest scale at which the largest group scale clips nothing. NaN if the row is not finite.
struct Int4RowScale {
  FloatRows w;
  float* scale;

  NARROWS_INLINE void operator()(int64_t n) const {
    uint32_t above = 0;
    uint32_t below = 0;
    for (int64_t k = 0; k < w.columns; ++k) {
      const uint32_t bits = float_bits(w.at(n, k));
      above = larger(above, bits < kSignBit ? bits : 0);
      below = larger(below, bits < kSignBit ? 0 : bits - kSignBit);
    }
    const float step = larger(bits_float(above) / 7, bits_float(below) / 8);
    const bool finite = larger(above, below) < kInfinityBits;
    scale[n] = finite ? larger(step / kMaxInt4GroupScale, 0x1p-126F) : bits_float(kNanBits);
  }
};

/// Each call tries every group scale on one group, and encodes it with the first that has the least weighted squared
/// error. A per-channel weight has one group a row, whose scale goes into the row's.
struct SearchInt4Group {
  FloatRows w;
  int64_t group_size;
  /// The weight of each column's error. If null, an element's is its magnitude plus half its group's mean one, after an
  /// idea of llama.cpp's: the plain squared error would clip the large weights on which a model depends most.
  const float* importance;
  int8_t* values;
  float* scale;
  /// Null for a per-channel weight.
  float* group_scale;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t n = index * group_size / w.columns;
    const int64_t first = index * group_size % w.columns;
    const float row_scale = scale[n];
    if (!is_finite(row_scale)) return;
    const float step = best_step(n, first, row_scale);
    for (int64_t k = first; k < first + group_size; ++k) {
      values[n * w.columns + k] = static_cast<int8_t>(clamped(round_to_int(w.at(n, k) / row_scale / step), -8, 7));
    }
    if (group_scale == nullptr) {
      scale[n] = row_scale * step;
    } else {
      group_scale[index] = step;
    }
  }

  /// The candidates are the inner loop, which the compiler vectorizes with no change to the order of any sum.
  [[nodiscard]] NARROWS_INLINE float best_step(int64_t n, int64_t first, float row_scale) const {
    const float least_weight = importance == nullptr ? rounded_product(mean_magnitude(n, first, row_scale), 0.5F) : 0;
    float errors[kMaxInt4GroupScale] = {};
    float inverses[kMaxInt4GroupScale];
    for (int i = 0; i < kMaxInt4GroupScale; ++i) inverses[i] = 1 / static_cast<float>(i + 1);
    for (int64_t k = first; k < first + group_size; ++k) {
      const float value = w.at(n, k) / row_scale;
      const float magnitude = fabsf(value);
      const auto limit = static_cast<float>(7 + (float_bits(value) >> 31));
      const float weight = importance == nullptr ? magnitude + least_weight : importance[k];
#ifndef __CUDACC__
#pragma GCC unroll 4  // GCC would unroll all of it first, and then not vectorize it.
#endif
      for (int i = 0; i < kMaxInt4GroupScale; ++i) {
        const auto code = static_cast<float>(round_to_int(smaller(rounded_product(magnitude, inverses[i]), limit)));
        const float error = rounded_product(code, static_cast<float>(i + 1)) - magnitude;
        errors[i] += rounded_product(weight, rounded_product(error, error));
      }
    }
    int best = 0;
    float least = errors[0];
    for (int i = 1; i < kMaxInt4GroupScale; ++i) {
      best = errors[i] < least ? i : best;
      least = smaller(least, errors[i]);
    }
    return static_cast<float>(best + 1);
  }

  [[nodiscard]] NARROWS_INLINE float mean_magnitude(int64_t n, int64_t first, float row_scale) const {
    float sum = 0;
    for (int64_t k = first; k < first + group_size; ++k) sum += fabsf(w.at(n, k) / row_scale);
    return sum / static_cast<float>(group_size);
  }
};

/// Clipping shrinks a row, and that compounds from layer to layer. Call n corrects row n's scale after the search, so
/// that the row's error is orthogonal to the row.
struct UnbiasInt4Row {
  SearchInt4Group search;

  NARROWS_INLINE void operator()(int64_t n) const {
    const float row_scale = search.scale[n];
    if (!is_finite(row_scale)) return;
    const int64_t groups = search.w.columns / search.group_size;
    float wanted = 0;
    float got = 0;
    for (int64_t group = 0; group < groups; ++group) {
      const float step = search.group_scale == nullptr ? 1 : search.group_scale[n * groups + group];
      for (int64_t k = group * search.group_size; k < (group + 1) * search.group_size; ++k) {
        const float value = search.w.at(n, k) / row_scale;
        wanted += rounded_product(value, value);
        got += rounded_product(value, step * static_cast<float>(search.values[n * search.w.columns + k]));
      }
    }
    if (got > 0) search.scale[n] = row_scale * (wanted / got);
  }
};

}  // namespace narrows
