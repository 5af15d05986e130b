// The vector primitives of portable.h for AVX-512 (F, BW, DQ and VL) with VNNI.
#pragma once

// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define NARROWS_VECTOR_BYTES 64
#include "cpu/isa/vectors.h"

namespace narrows::cpu::NARROWS_ISA {

inline constexpr int kNBlockVectors = 2;
inline constexpr int kIntegerTileTokens = 8;
inline constexpr int kFloatTileTokens = 8;
inline constexpr bool kNarrowPartials = false;
inline constexpr int kQuadExcess = 128;

NARROWS_INLINE U32 add_products(U32 partials, U32 unsigned_bytes, U32 signed_bytes) {
  // With the intrinsic, GCC 12 copies each accumulator to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(partials) : "v"(unsigned_bytes), "v"(signed_bytes));
  return partials;
}

NARROWS_INLINE U32 widen_partials(U32 partials, U32 factors) { return partials * factors; }

NARROWS_INLINE U32 add_quads(U32 acc, U32 unsigned_bytes, U32 signed_bytes) {
  return add_products(acc, unsigned_bytes, signed_bytes);
}

NARROWS_INLINE U32 add_pairs(U32 acc, U32 a, U32 b) {
  return acc + bits_as<U32>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
}

NARROWS_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

NARROWS_INLINE F32 square_root(F32 values) { return _mm512_sqrt_ps(values); }

NARROWS_INLINE F32 repeat_four(const float* from) { return _mm512_broadcast_f32x4(_mm_loadu_ps(from)); }

NARROWS_INLINE U32 load_bytes(const void* from) { return bits_as<U32>(_mm512_cvtepi8_epi32(load<__m128i>(from))); }

NARROWS_INLINE void store_bytes(void* to, U32 lanes) { store(to, _mm512_cvtepi32_epi8(bits_as<__m512i>(lanes))); }

NARROWS_INLINE U32 load_words(const void* from) { return bits_as<U32>(_mm512_cvtepi16_epi32(load<__m256i>(from))); }

NARROWS_INLINE void store_words(void* to, U32 lanes) { store(to, _mm512_cvtepi32_epi16(bits_as<__m512i>(lanes))); }

NARROWS_INLINE U16 load_bytes_as_words(const void* from) {
  return bits_as<U16>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

NARROWS_INLINE F32 load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

NARROWS_INLINE void store_float16(void* to, F32 values) {
  store(to, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

template <int kHalf>
NARROWS_INLINE F32 widen_float16(U16 codes) {
  const auto words = bits_as<__m512i>(codes);
  return _mm512_cvtph_ps(kHalf == 0 ? _mm512_castsi512_si256(words) : _mm512_extracti32x8_epi32(words, 1));
}

NARROWS_INLINE U32 look_up_bytes(const void* table, U32 indices) {
  return bits_as<U32>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), bits_as<__m512i>(indices)));
}

NARROWS_INLINE U32 gather(const void* table, U32 offsets) {
  return bits_as<U32>(_mm512_i32gather_epi32(bits_as<__m512i>(offsets), table, 1));
}

NARROWS_INLINE uint32_t largest_lane(I32 lanes) { return _mm512_reduce_max_epi32(bits_as<__m512i>(lanes)); }

}  // namespace narrows::cpu::NARROWS_ISA
