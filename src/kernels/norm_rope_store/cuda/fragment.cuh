// A fragment: the 16 consecutive columns of a row that one thread holds in registers.
#pragma once

#include <cuda_fp16.h>

#include "cuda/convert.cuh"
#include "cuda/encode.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/math.cuh"
#include "kernels/norm_rope_store/params.h"

namespace narrows::cuda {

template <class Words>
struct Unaligned {
  uint8_t bytes[sizeof(Words)];
};

/// These two accept any alignment, which only an unusual page stride needs. The byte accesses are volatile, or the
/// compiler may merge them with the aligned path.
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

/// kCount floats in registers.
template <int kCount>
struct FloatArray {
  float at[kCount] = {};

  /// `from` is aligned to 16 bytes.
  template <DType kType>
  static __device__ __forceinline__ FloatArray load(const void* from) {
    FloatArray values;
#pragma unroll
    for (int first = 0; first < kCount; first += kVector) {
      const auto vector = static_cast<const FloatVector<kType>*>(from)[first / kVector];
#pragma unroll
      for (int i = 0; i < kVector / 2; ++i) values.set_pair(first / 2 + i, vector.pair(i));
    }
    return values;
  }

  static __device__ __forceinline__ FloatArray load(Floats floats) {
    if (floats.dtype == DType::kFloat32) return load<DType::kFloat32>(floats.data);
    if (floats.dtype == DType::kBFloat16) return load<DType::kBFloat16>(floats.data);
    return load<DType::kFloat16>(floats.data);
  }

  template <DType kType>
  __device__ __forceinline__ void store(uint8_t* to) const {
#pragma unroll
    for (int first = 0; first < kCount; first += kVector) {
      FloatVector<kType> vector;
#pragma unroll
      for (int i = 0; i < kVector / 2; ++i) vector.set_pair(i, at[first + 2 * i], at[first + 2 * i + 1]);
      store_words(to + first * vector.kBytes, vector);
    }
  }

  __device__ __forceinline__ void store(uint8_t* to, DType dtype) const {
    if (dtype == DType::kFloat32) return store<DType::kFloat32>(to);
    dtype == DType::kBFloat16 ? store<DType::kBFloat16>(to) : store<DType::kFloat16>(to);
  }

  template <int kFirst, int kPart>
  __device__ __forceinline__ FloatArray<kPart> part() const {
    FloatArray<kPart> values;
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
        set_pair(i, unpack_pair<kType>(pack_pair<kType>(at[2 * i], at[2 * i + 1])));
      }
    }
  }

  /// The largest magnitude_bits.
  __device__ __forceinline__ uint32_t amax() const {
    float top = 0;
#pragma unroll
    for (const float value : at) top = max_nan(top, fabsf(value));
    return float_bits(top);
  }
};

using Fragment = FloatArray<kFragmentColumns>;
using Vec8 = FloatArray<kVector>;

/// A fragment in its memory format. The constructor issues the loads in program order, and only `to_float` waits for
/// them, so a thread can keep several in flight.
class RawFragment {
 public:
  RawFragment() = default;

  /// The second eight columns start `gap` bytes after the end of the first.
  __device__ __forceinline__ explicit RawFragment(Floats from, int gap = 0) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i >= kLoads / 2 && from.dtype != DType::kFloat32) break;
      const bool is_second = i >= (from.dtype == DType::kFloat32 ? kLoads / 2 : kLoads / 4);
      load_16_in_order(words_ + 4 * i, static_cast<const uint8_t*>(from.data) + 16 * i + (is_second ? gap : 0));
    }
  }

  __device__ __forceinline__ Fragment to_float(DType dtype) const {
    Fragment fragment;
    if (dtype == DType::kFloat32) {
      fragment.update([&](float, int i) { return bits_float(words_[i]); });
    } else {
      fragment = dtype == DType::kBFloat16 ? unpack<DType::kBFloat16>() : unpack<DType::kFloat16>();
    }
    return fragment;
  }

 private:
  static constexpr int kLoads = kFragmentColumns / 4;

  template <DType kType>
  __device__ __forceinline__ Fragment unpack() const {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < kFragmentColumns / 2; ++i) fragment.set_pair(i, unpack_pair<kType>(words_[i]));
    return fragment;
  }

  uint32_t words_[kFragmentColumns];
};

/// The same deferred load for one entry of a slot mapping.
class RawSlot {
 public:
  RawSlot() = default;

  static __device__ __forceinline__ const int32_t* address(const Slots& slots, int index) {
    return static_cast<const int32_t*>(slots.data) + (index << slots.is_int64);
  }

  __device__ __forceinline__ RawSlot(const Slots& slots, int index) {
    const int32_t* words = address(slots, index);
    load_in_order(low_, words);
    load_in_order(high_, words + slots.is_int64);
  }

  __device__ __forceinline__ int64_t value(const Slots& slots) const {
    return int64_t{slots.is_int64 ? high_ : low_ >> 31} << 32 | static_cast<uint32_t>(low_);
  }

 private:
  int32_t low_;
  int32_t high_;
};

/// Eight consecutive entries of the RoPE tables.
class CosSin {
 public:
  __device__ __forceinline__ CosSin(const Rope& rope, int64_t first) : rope_(rope) {
    if (rope.cos.dtype == DType::kFloat32) {
      load<DType::kFloat32>(first);
    } else {
      rope.cos.dtype == DType::kBFloat16 ? load<DType::kBFloat16>(first) : load<DType::kFloat16>(first);
    }
  }

  __device__ __forceinline__ float rotate(int entry, float own, float other, bool second) const {
    return Rope::rotate(own, other, cos_.at[entry], rope_.sign(second) * sin_.at[entry]);
  }

 private:
  template <DType kType>
  __device__ __forceinline__ void load(int64_t first) {
    cos_ = Vec8::load<kType>(Floats{rope_.cos.data, kType}.from(first).data);
    sin_ = Vec8::load<kType>(Floats{rope_.sin.data, kType}.from(first).data);
  }

  const Rope& rope_;
  Vec8 cos_;
  Vec8 sin_;
};

template <CodeType kCode>
struct alignas(2 * sizeof(CodeVector<kCode>)) FragmentCodes {
  CodeVector<kCode> vectors[2];
};

template <CodeType kCode, bool kDynamic = true>
__device__ __forceinline__ void store_codes(uint8_t* to, const Fragment& quotients) {
  store_words(to, FragmentCodes<kCode>{encode_vector<kCode, kDynamic>(quotients.at),
                                       encode_vector<kCode, kDynamic>(quotients.at + kVector)});
}

/// cache_scale for CacheEncoding::kV41Fp4, as an E4M3 code. Its groups have only 16 values, so the general version's
/// instructions would show in the kernel's time.
__device__ __forceinline__ uint32_t e4m3_scale(uint32_t amax_bits) {
  const float ratio = Divider(code_limit(CodeType::kMxFp4)).quick(bits_float(amax_bits));
  return pack_e4m3_pair(larger(ratio, 0x1p-9F), 0);
}

/// Encodes bfloat16 values as E2M1 under an E4M3 scale that is not NaN, two at a time in half2 arithmetic.
///
/// Such a quotient either lies exactly between two codes or is a relative 2^-8 or more away from there, so rounding it
/// to float16 does not change its code. The code is piecewise linear in the magnitude: the minimum of four linear
/// segments. Adding 1024, where float16's ulp is 1, rounds that to an integer.
__device__ __forceinline__ FragmentCodes<CodeType::kMxFp4> encode_e2m1_via_half2(const Fragment& fragment,
                                                                                 float scale) {
  const auto splat = [](float value) { return __float2half2_rn(value); };
  constexpr float kUlpOne = 1024;
  const float reciprocal = __fdividef(1, scale);
  uint32_t pairs[kFragmentColumns / 2];
#pragma unroll
  for (int i = 0; i < kFragmentColumns / 2; ++i) {
    const __half2 quotients = __floats2half2_rn(fragment.at[2 * i] * reciprocal, fragment.at[2 * i + 1] * reciprocal);
    const auto segment = [&](float slope, float offset) {
      return __hfma2(__habs2(quotients), splat(slope), splat(kUlpOne + offset));
    };
    const __half2 least = __hmin2(__hmin2(segment(2, 0), segment(1, 2)), __hmin2(segment(0.5F, 4), splat(kUlpOne + 7)));
    const uint32_t codes = bits_as<uint32_t>(least) | (bits_as<uint32_t>(quotients) >> 12 & 0x00080008U);
    pairs[i] = (codes - 0x64006400U) * 0x01001000U;  // Drops the 1024s, and joins the two codes in the top byte.
  }
  const auto top_bytes = [&](int first) {
    return __byte_perm(__byte_perm(pairs[first], pairs[first + 1], 0x73),
                       __byte_perm(pairs[first + 2], pairs[first + 3], 0x73), 0x5410);
  };
  return {top_bytes(0), top_bytes(4)};
}

/// Leaves quotients that encode to the same codes as correctly rounded ones, or zeros if the scale is not finite.
__device__ __forceinline__ void divide_by_scale(Fragment& fragment, float scale, const RowFormat& format) {
  if (!Divider::is_quick(scale)) [[unlikely]] {
    const float shift = scale < 1 ? 0x1p80F : 0x1p-64F;
    fragment.update([&](float value, int) { return is_finite(scale) ? value * shift : 0; });
    scale = is_finite(scale) ? scale * shift : 1;
  }
  const Divider divider(scale);
  if (format.static_scale != nullptr) fragment.update([&](float value, int) { return divider.bounded(value); });
  if (format.rule.round_up) {
    fragment.update([&](float value, int) { return divider.exact(value); });
  } else {
    fragment.update([&](float value, int) { return divider.quick(value); });
  }
}

__device__ __forceinline__ void encode_fragment(uint8_t* to, Fragment fragment, float scale, float zero_point,
                                                const RowFormat& format) {
  divide_by_scale(fragment, scale, format);
  if (format.through_float16) {
    fragment.update([&](float value, int) { return value + zero_point; });
    fragment.round_to<DType::kFloat16>();
    return store_codes<CodeType::kInt8, false>(to, fragment);
  }
  switch (format.rule.type) {
    case CodeType::kInt8:
      return store_codes<CodeType::kInt8>(to, fragment);
    case CodeType::kHiFloat8:
      return store_codes<CodeType::kHiFloat8>(to, fragment);
    case CodeType::kMxFp4:
      return store_codes<CodeType::kMxFp4>(to, fragment);
    default:
      return store_codes<CodeType::kFp8>(to, fragment);
  }
}

}  // namespace narrows::cuda
