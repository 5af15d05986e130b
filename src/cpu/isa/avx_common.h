// The vector primitives of portable.h that AVX2 and AVX-VNNI share: all but the integer dot products.
#pragma once

#include <immintrin.h>

#define NARROWS_VECTOR_BYTES 32
#include "cpu/isa/vectors.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kNBlockVectors = 2;
inline constexpr int kFloatTileTokens = 6;
inline constexpr int kQuadExcess = 128;

NARROWS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

NARROWS_INLINE F32 square_root(F32 values) { return _mm256_sqrt_ps(values); }

NARROWS_INLINE F32 repeat_four(const float* from) { return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)); }

NARROWS_INLINE U32 load_bytes(const void* from) { return bits_as<U32>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }

NARROWS_INLINE void store_bytes(void* to, U32 lanes) {
  const __m256i quads = _mm256_shuffle_epi8(bits_as<__m256i>(lanes), _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1)));
}

NARROWS_INLINE U32 load_words(const void* from) { return bits_as<U32>(_mm256_cvtepi16_epi32(load<__m128i>(from))); }

NARROWS_INLINE void store_words(void* to, U32 lanes) {
  const auto words = bits_as<__m256i>(lanes & 0xFFFFU);
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

NARROWS_INLINE U16 load_bytes_as_words(const void* from) {
  return bits_as<U16>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

NARROWS_INLINE F32 load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

NARROWS_INLINE void store_float16(void* to, F32 values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

template <int kHalf>
NARROWS_INLINE F32 widen_float16(U16 codes) {
  const auto words = bits_as<__m256i>(codes);
  return _mm256_cvtph_ps(kHalf == 0 ? _mm256_castsi256_si128(words) : _mm256_extracti128_si256(words, 1));
}

NARROWS_INLINE U32 look_up_bytes(const void* table, U32 indices) {
  return bits_as<U32>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), bits_as<__m256i>(indices)));
}

NARROWS_INLINE U32 gather(const void* table, U32 offsets) {
  return bits_as<U32>(_mm256_i32gather_epi32(static_cast<const int*>(table), bits_as<__m256i>(offsets), 1));
}

NARROWS_INLINE uint32_t largest_lane(I32 lanes) {
  const auto eight = bits_as<__m256i>(lanes);
  const __m128i four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
  const __m128i two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
  return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_epi64(two, 32)));
}

}  // namespace narrows::cpu::NARROWS_ISA
