// The sixteen neighbouring columns of a row that one GPU thread holds.
#pragma once

#include <cuda_fp16.h>

#include "cuda/convert.cuh"
#include "cuda/encode.cuh"
#include "kernels/norm_rope_store/job.h"

namespace narrows::sm90 {

template <class Words>
struct Unaligned {
  uint8_t bytes[sizeof(Words)];
};

/// These two take any alignment, though only an unusual stride between pages needs that. Their single bytes are
/// volatile, or the compiler may merge them with the aligned access.
template <class Words>
__device__ __forceinline__ Words load_words(const uint8_t* from) {
  if (is_aligned(from, alignof(Words))) return *reinterpret_cast<const Words*>(from);
  Unaligned<Words> copy;
#pragma unroll
  for (size_t i = 0; i < sizeof(Words); ++i) copy.bytes[i] = static_cast<const volatile uint8_t*>(from)[i];
  return bits_as<Words>(copy);
}

template <class Words>
__device__ __forceinline__ void store_words(uint8_t* to, const Words& words) {
  if (is_aligned(to, alignof(Words))) [[likely]] {
    *reinterpret_cast<Words*>(to) = words;
  } else {
    const auto copy = bits_as<Unaligned<Words>>(words);
#pragma unroll
    for (size_t i = 0; i < sizeof(Words); ++i) static_cast<volatile uint8_t*>(to)[i] = copy.bytes[i];
  }
}

template <int kCount>
struct Values {
  float at[kCount] = {};

  /// `from` is a multiple of 16 bytes.
  template <DType kType>
  static __device__ __forceinline__ Values load(const void* from) {
    Values values;
#pragma unroll
    for (int first = 0; first < kCount; first += cuda::kVector) {
      const auto vector = static_cast<const cuda::FloatVector<kType>*>(from)[first / cuda::kVector];
#pragma unroll
      for (int i = 0; i < cuda::kVector / 2; ++i) values.set_pair(first / 2 + i, vector.pair(i));
    }
    return values;
  }

  static __device__ __forceinline__ Values load(Floats floats) {
    if (floats.dtype == DType::kFloat32) return load<DType::kFloat32>(floats.data);
    if (floats.dtype == DType::kBFloat16) return load<DType::kBFloat16>(floats.data);
    return load<DType::kFloat16>(floats.data);
  }

  template <DType kType>
  __device__ __forceinline__ void store(uint8_t* to) const {
#pragma unroll
    for (int first = 0; first < kCount; first += cuda::kVector) {
      cuda::FloatVector<kType> vector;
#pragma unroll
      for (int i = 0; i < cuda::kVector / 2; ++i) vector.set_pair(i, at[first + 2 * i], at[first + 2 * i + 1]);
      store_words(to + first * vector.kBytes, vector);
    }
  }

  __device__ __forceinline__ void store(uint8_t* to, DType dtype) const {
    if (dtype == DType::kFloat32) return store<DType::kFloat32>(to);
    dtype == DType::kBFloat16 ? store<DType::kBFloat16>(to) : store<DType::kFloat16>(to);
  }

  template <int kFirst, int kPart>
  __device__ __forceinline__ Values<kPart> part() const {
    Values<kPart> values;
    values.update([&](float, int i) { return at[kFirst + i]; });
    return values;
  }

  __device__ __forceinline__ void set_pair(int pair, float2 values) {
    at[2 * pair] = values.x;
    at[2 * pair + 1] = values.y;
  }

  /// Replaces each value by change(value, index).
  template <class Change>
  __device__ __forceinline__ void update(Change change) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = change(at[i], i);
  }

  template <DType kType>
  __device__ __forceinline__ void round_to() {
    if constexpr (kType != DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        set_pair(i, cuda::unpack_pair<kType>(cuda::pack_pair<kType>(at[2 * i], at[2 * i + 1])));
      }
    }
  }

  /// The largest magnitude_bits.
  __device__ __forceinline__ uint32_t amax() const {
    float top = 0;
#pragma unroll
    for (const float value : at) asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(fabsf(value)));
    return float_bits(top);
  }
};

using Piece = Values<RowJob::kPiece>;
using Eight = Values<cuda::kVector>;

/// A piece as it lies in memory. Making one starts its loads in the order of the program, and only `widen` waits for
/// them.
class PendingPiece {
 public:
  PendingPiece() = default;

  /// The second eight columns start `gap` bytes after the end of the first.
  __device__ __forceinline__ explicit PendingPiece(Floats from, int gap = 0) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (i >= kQuads / 2 && from.dtype != DType::kFloat32) break;
      const bool is_second = i >= (from.dtype == DType::kFloat32 ? kQuads / 2 : kQuads / 4);
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words_[4 * i]), "=r"(words_[4 * i + 1]), "=r"(words_[4 * i + 2]), "=r"(words_[4 * i + 3])
                   : "l"(static_cast<const uint8_t*>(from.data) + 16 * i + (is_second ? gap : 0)));
    }
  }

  __device__ __forceinline__ Piece widen(DType dtype) const {
    Piece piece;
    if (dtype == DType::kFloat32) {
      piece.update([&](float, int i) { return bits_float(words_[i]); });
    } else {
      piece = dtype == DType::kBFloat16 ? unpack<DType::kBFloat16>() : unpack<DType::kFloat16>();
    }
    return piece;
  }

 private:
  static constexpr int kQuads = RowJob::kPiece / 4;

  template <DType kType>
  __device__ __forceinline__ Piece unpack() const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < RowJob::kPiece / 2; ++i) piece.set_pair(i, cuda::unpack_pair<kType>(words_[i]));
    return piece;
  }

  uint32_t words_[RowJob::kPiece];
};

/// The same for a slot.
class PendingSlot {
 public:
  PendingSlot() = default;

  static __device__ __forceinline__ const int32_t* address(const Slots& slots, int index) {
    return static_cast<const int32_t*>(slots.numbers) + (index << slots.wide);
  }

  __device__ __forceinline__ PendingSlot(const Slots& slots, int index) {
    const int32_t* words = address(slots, index);
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(low_) : "l"(words));
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(high_) : "l"(words + slots.wide));
  }

  __device__ __forceinline__ int64_t widen(const Slots& slots) const {
    return int64_t{slots.wide ? high_ : low_ >> 31} << 32 | static_cast<uint32_t>(low_);
  }

 private:
  int32_t low_;
  int32_t high_;
};

/// Eight neighbouring entries of a rotation's tables.
class Angles {
 public:
  __device__ __forceinline__ Angles(const Rotation& rotation, int64_t first) : rotation_(rotation) {
    if (rotation.cos.dtype == DType::kFloat32) {
      load<DType::kFloat32>(first);
    } else {
      rotation.cos.dtype == DType::kBFloat16 ? load<DType::kBFloat16>(first) : load<DType::kFloat16>(first);
    }
  }

  __device__ __forceinline__ float turn(int entry, float own, float other, bool second) const {
    return Rotation::turn(own, other, cos_.at[entry], rotation_.sign(second) * sin_.at[entry]);
  }

 private:
  template <DType kType>
  __device__ __forceinline__ void load(int64_t first) {
    cos_ = Eight::load<kType>(Floats{rotation_.cos.data, kType}.from(first).data);
    sin_ = Eight::load<kType>(Floats{rotation_.sin.data, kType}.from(first).data);
  }

  const Rotation& rotation_;
  Eight cos_;
  Eight sin_;
};

template <CodeType kCode>
struct alignas(2 * sizeof(cuda::CodeVector<kCode>)) PieceCodes {
  cuda::CodeVector<kCode> vectors[2];
};

template <CodeType kCode, bool kDynamic = true>
__device__ __forceinline__ void store_codes(uint8_t* to, const Piece& quotients) {
  store_words(to, PieceCodes<kCode>{cuda::encode_vector<kCode, kDynamic>(quotients.at),
                                    cuda::encode_vector<kCode, kDynamic>(quotients.at + cuda::kVector)});
}

/// The code of cache_scale for CacheEncoding::kV41Fp4, whose groups are so small that its instructions would count.
__device__ __forceinline__ uint32_t e4m3_scale(uint32_t largest_bits) {
  const float ratio = cuda::Divider(code_limit(CodeType::kMxFp4)).quick(bits_float(largest_bits));
  return cuda::pack_e4m3_pair(larger(ratio, 0x1p-9F), 0);
}

/// The E2M1 codes of bfloat16 values under an E4M3 scale that is not NaN, two at a time.
///
/// Such a quotient is either halfway between two codes or at least 2^-8 of itself away from there, so float16 keeps its
/// code. As a function of the magnitude, the code is the least of four straight lines, rounded.
__device__ __forceinline__ PieceCodes<CodeType::kMxFp4> encode_short_e2m1(const Piece& piece, float scale) {
  const auto both = [](float value) { return __float2half2_rn(value); };
  constexpr float kUnitLastPlace = 1024;
  const float reciprocal = __fdividef(1, scale);
  uint32_t pairs[RowJob::kPiece / 2];
#pragma unroll
  for (int i = 0; i < RowJob::kPiece / 2; ++i) {
    const __half2 quotients = __floats2half2_rn(piece.at[2 * i] * reciprocal, piece.at[2 * i + 1] * reciprocal);
    const auto line = [&](float slope, float offset) {
      return __hfma2(__habs2(quotients), both(slope), both(kUnitLastPlace + offset));
    };
    const __half2 least = __hmin2(__hmin2(line(2, 0), line(1, 2)), __hmin2(line(0.5F, 4), both(kUnitLastPlace + 7)));
    const uint32_t codes = bits_as<uint32_t>(least) | (bits_as<uint32_t>(quotients) >> 12 & 0x00080008U);
    pairs[i] = (codes - 0x64006400U) * 0x01001000U;  // Drops the 1024s, and joins the two codes in the top byte.
  }
  const auto tops = [&](int first) {
    return __byte_perm(__byte_perm(pairs[first], pairs[first + 1], 0x73),
                       __byte_perm(pairs[first + 2], pairs[first + 3], 0x73), 0x5410);
  };
  return {tops(0), tops(4)};
}

/// Leaves quotients that have the codes of the correctly rounded ones, or zeros if the scale is not finite.
__device__ __forceinline__ void divide(Piece& piece, float scale, const RowFormat& format) {
  if (!cuda::Divider::is_quick(scale)) [[unlikely]] {
    const float shift = scale < 1 ? 0x1p80F : 0x1p-64F;
    piece.update([&](float value, int) { return is_finite(scale) ? value * shift : 0; });
    scale = is_finite(scale) ? scale * shift : 1;
  }
  const cuda::Divider divider(scale);
  if (format.given != nullptr) piece.update([&](float value, int) { return divider.bounded(value); });
  if (format.rule.round_up) {
    piece.update([&](float value, int) { return divider.exact(value); });
  } else {
    piece.update([&](float value, int) { return divider.quick(value); });
  }
}

__device__ __forceinline__ void encode_piece(uint8_t* to, Piece piece, float scale, float zero_point,
                                             const RowFormat& format) {
  divide(piece, scale, format);
  if (format.through_float16) {
    piece.update([&](float value, int) { return value + zero_point; });
    piece.round_to<DType::kFloat16>();
    return store_codes<CodeType::kInt8, false>(to, piece);
  }
  switch (format.rule.type) {
    case CodeType::kInt8:
      return store_codes<CodeType::kInt8>(to, piece);
    case CodeType::kHiFloat8:
      return store_codes<CodeType::kHiFloat8>(to, piece);
    case CodeType::kMxFp4:
      return store_codes<CodeType::kMxFp4>(to, piece);
    default:
      return store_codes<CodeType::kFp8>(to, piece);
  }
}

}  // namespace narrows::sm90
