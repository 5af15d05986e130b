// Converts KV tokens to float32, with the instruction set that the including file is compiled for.
#pragma once

#include "cpu/vector_formats.h"
#include "ops/sparse_mla/params.h"

namespace narrows::cpu::NARROWS_ISA {

NARROWS_INLINE void upconvert(const void* from, DType dtype, int count, float* to) {
  for (int d = 0; d < count; d += kLanes) store(to + d, load_floats(from, dtype, d));
}

/// Rounds to nearest, ties to even. A NaN must have its low 16 bits clear.
NARROWS_INLINE F32 round_to_bfloat16(F32 values) {
  const auto bits = bits_as<U32>(values);
  return bits_as<F32>((bits + 0x7FFFU + ((bits >> 16) & 1U)) & 0xFFFF0000U);
}

template <bool kRounds>
NARROWS_INLINE void dequantize_e4m3(const uint8_t* codes, int count, float scale, float* to) {
  for (int d = 0; d < count; d += 2 * kLanes) {
    const U16 float16s = e4m3_as_float16(load_bytes_as_words(codes + d));
    const F32 low = widen_float16<0>(float16s) * kFloat16Shrink * scale;
    const F32 high = widen_float16<1>(float16s) * kFloat16Shrink * scale;
    store(to + d, kRounds ? round_to_bfloat16(low) : low);
    store(to + d + kLanes, kRounds ? round_to_bfloat16(high) : high);
  }
}

template <CacheEncoding kEncoding>
NARROWS_INLINE void dequantize_token(const TokenAddress& token, float* to) {
  constexpr CacheRecord kRecord = cache_record(kEncoding);
  for (int group = 0; group < kRecord.groups(); ++group) {
    const int first = group * kRecord.group_size;
    const float scale = load_cache_scale(kRecord, token.scales, group);
    if constexpr (kRecord.codes == CodeType::kMxFp4) {
      for (int d = first; d < first + kRecord.group_size; d += kLanes) {
        store(to + d, decode_lanes(kRecord.codes, load_codes(kRecord.codes, token.data, d)) * scale);
      }
    } else if (scale >= 0x1p-100F && scale == ceil_to_power_of_two(scale)) {  // Then code · scale is exact in bfloat16.
      dequantize_e4m3<false>(token.data + first, kRecord.group_size, scale, to + first);
    } else {
      dequantize_e4m3<true>(token.data + first, kRecord.group_size, is_nan(scale) ? bits_float(kNanBits) : scale,
                            to + first);
    }
  }
  upconvert(token.data + kRecord.tail_offset, DType::kBFloat16, kRecord.dims - kRecord.coded_dims,
            to + kRecord.coded_dims);
}

NARROWS_INLINE void load_token(const SparseMlaParams& params, CacheEncoding encoding, const TokenAddress& token,
                               float* to) {
  switch (encoding) {
    case CacheEncoding::kPlain:
      return upconvert(token.data, params.dtype, params.problem.dims, to);
    case CacheEncoding::kV32Fp8:
      return dequantize_token<CacheEncoding::kV32Fp8>(token, to);
    case CacheEncoding::kV4Fp8:
      return dequantize_token<CacheEncoding::kV4Fp8>(token, to);
    case CacheEncoding::kV41Fp8:
      return dequantize_token<CacheEncoding::kV41Fp8>(token, to);
    case CacheEncoding::kV41Fp4:
      return dequantize_token<CacheEncoding::kV41Fp4>(token, to);
  }
}

NARROWS_INLINE void prefetch_token(const SparseMlaParams& params, CacheEncoding encoding, const TokenAddress& token) {
  constexpr int kCacheLineBytes = 64;
  const int bytes = encoding == CacheEncoding::kPlain ? 2 * params.problem.dims : cache_record(encoding).token_bytes;
  for (int offset = 0; offset < bytes; offset += kCacheLineBytes) __builtin_prefetch(token.data + offset);
  __builtin_prefetch(token.scales);
}

}  // namespace narrows::cpu::NARROWS_ISA
