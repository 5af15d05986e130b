// What the microkernels share that multiply weights with group scales by floats, or by E4M3 codes as floats.
#pragma once

#include <cstdint>

#include "cpu/vector_formats.h"
#include "kernels/gemm/cpu/microkernel.h"

namespace narrows::cpu::NARROWS_ISA {

/// Reads the group scales and zero points of an N block.
template <ScaleType kScaleType>
class GroupReader {
 public:
  /// scale() is this many times too small.
  static constexpr float kShrink = kScaleType == ScaleType::kE4M3 ? kFloat16Shrink : 1;

  GroupReader(const PackedMatrix& b, const NBlock& n_block) {
    // A weight without groups reads the same neutral scales for every group.
    static constexpr uint16_t kOnes[kPanelRows] = {0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00,
                                                   0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00, 0x3C00};
    if (b.group_size != 0) {
      group_shift_ = __builtin_ctzll(b.group_size);
      group_stride_ = kPanelRows * b.group_bytes();
    }
    for (int v = 0; v < kNBlockVectors; ++v) {
      const int64_t row = n_block.vector_row[v];
      scales_[v] = reinterpret_cast<const uint8_t*>(kOnes);
      if (b.group_size == 0) continue;
      const uint8_t* run = b.group_byte(row / kPanelRows * b.groups * group_stride_);
      scales_[v] = run + row % kPanelRows * scale_bytes(kScaleType);
      if (b.has_zero_points) zero_points_[v] = run + kPanelRows * scale_bytes(kScaleType) + row % kPanelRows;
    }
  }

  /// Of column k.
  [[nodiscard]] NARROWS_INLINE F32 scale(int v, int64_t k) const {
    const uint8_t* from = scales_[v] + group_offset(k);
    if constexpr (kScaleType == ScaleType::kFloat16) {
      return load_float16(from);
    } else if constexpr (kScaleType == ScaleType::kE4M3 && kNBlockVectors == 2 && kNBlockRows == kPanelRows) {
      // It is neither negative nor NaN, and one vector of float16 holds the whole N block's.
      const U16 halves = load_bytes_as_words(scales_[0] + group_offset(k)) << 7;
      return v == 0 ? widen_float16<0>(halves) : widen_float16<1>(halves);
    } else if constexpr (kScaleType == ScaleType::kE4M3) {
      // The second reading is the smaller one just where the code is subnormal.
      const auto normal = bits_as<F32>((load_bytes(from) << 20) + (112U << 23));
      const F32 subnormal = multiply_add(normal, broadcast(2.0F), broadcast(-0x1p-14F));
      return subnormal < normal ? subnormal : normal;
    } else {
      const I32 exponent = 127 - bits_as<I32>(load_bytes(from) & 255U);
      return bits_as<F32>((exponent > 0 ? exponent : I32{}) << 23);
    }
  }

  /// As stored. A weight that has none gives `neutral`.
  [[nodiscard]] NARROWS_INLINE U32 zero_points(int v, int64_t k, uint32_t neutral) const {
    return zero_points_[0] == nullptr ? broadcast(neutral) : load_bytes(zero_points_[v] + group_offset(k)) & 255U;
  }

 private:
  [[nodiscard]] NARROWS_INLINE int64_t group_offset(int64_t k) const {
    return kScaleType == ScaleType::kE4M3 ? (k >> 4) * kPanelRows : (k >> group_shift_) * group_stride_;
  }

  const uint8_t* scales_[kNBlockVectors] = {};
  const uint8_t* zero_points_[kNBlockVectors] = {};
  int group_shift_ = 0;
  int64_t group_stride_ = 0;
};

/// With zeros past the end of the row.
inline void chunk_as_floats(const Activations& a, int64_t token, int64_t chunk, float* to) {
  uint8_t stored[kChunk * sizeof(float)];
  if (!a.is_float) {
    a.copy_chunk(token, chunk, stored);
    for (int64_t k = 0; k < kChunk; k += kLanes) store(to + k, decode_lanes(CodeType::kFp8, load_bytes(stored + k)));
  } else if (a.dtype == DType::kFloat32) {
    a.copy_chunk<sizeof(float)>(token, chunk, to);
  } else {
    a.copy_chunk<sizeof(uint16_t)>(token, chunk, stored);
    for (int64_t k = 0; k < kChunk; k += kLanes) store(to + k, load_floats(stored, a.dtype, k));
  }
}

/// Of each lane, with the bits of `largest`.
NARROWS_INLINE I32 largest_magnitudes(const float* chunk, I32 largest = I32{}) {
  NARROWS_UNROLL for (int64_t k = 0; k < kChunk; k += kLanes) {
    const I32 sizes = magnitudes(load<F32>(chunk + k));
    largest = sizes > largest ? sizes : largest;
  }
  return largest;
}

/// Tokens are divided by this power of two, near their largest magnitude, so that no sum leaves float32's range.
NARROWS_INLINE int token_exponent(uint32_t largest) {
  return clamped(static_cast<int>(largest >> 23) - 127, -126, 126);
}

}  // namespace narrows::cpu::NARROWS_ISA
