// The formats of quantized KV caches, for the host and the GPU. See docs/ops/sparse-mla.md.
//
// A packed KV token has three parts: codes for its leading dimensions, one scale for each group of those, and a
// bfloat16 tail for the remaining (RoPE) dimensions. The codes and the tail together are the token's data.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/scales.h"

namespace narrows {

class Check;

/// kPlain is a floating-point cache, which has no CacheRecord.
enum class CacheEncoding { kPlain, kV32Fp8, kV4Fp8, kV41Fp8, kV41Fp4 };

/// The byte layout of one packed KV token.
struct CacheRecord {
  int dims;
  int coded_dims;
  CodeType codes;  // kFp8 for E4M3, or kMxFp4 for E2M1.
  int group_size;
  DType scale_dtype;  // float32, E4M3, or uint8 for E8M0.
  int tail_offset;    // From the first code, in bytes.
  int scale_offset;   // The same, in a format that stores each token's scales with its data.
  int scale_bytes;    // Padding included.
  int token_bytes;

  [[nodiscard]] NARROWS_INLINE constexpr int groups() const { return coded_dims / group_size; }
};

NARROWS_INLINE constexpr CacheRecord cache_record(CacheEncoding encoding) {
  if (encoding == CacheEncoding::kV32Fp8) return {576, 512, CodeType::kFp8, 128, DType::kFloat32, 528, 512, 16, 656};
  if (encoding == CacheEncoding::kV4Fp8) return {512, 448, CodeType::kFp8, 64, DType::kUInt8, 448, 576, 8, 584};
  if (encoding == CacheEncoding::kV41Fp8) return {512, 512, CodeType::kFp8, 32, DType::kUInt8, 512, 512, 16, 528};
  return {512, 512, CodeType::kMxFp4, 16, DType::kFloat8E4M3, 256, 256, 32, 288};
}

/// Where the tokens of a page lie, in bytes from its start.
struct PageLayout {
  int64_t data_stride = 0;
  int64_t scale_start = 0;
  int64_t scale_stride = 0;

  [[nodiscard]] NARROWS_INLINE int64_t data(int64_t token) const { return token * data_stride; }
  [[nodiscard]] NARROWS_INLINE int64_t scales(int64_t token) const { return scale_start + token * scale_stride; }
};

struct CacheFormat {
  std::string_view name;
  CacheEncoding encoding;
  /// If set, a page holds the data of all its tokens first, and then all their scales.
  bool split;

  [[nodiscard]] constexpr CacheRecord record() const { return cache_record(encoding); }

  [[nodiscard]] constexpr PageLayout layout(int64_t page_tokens) const {
    const CacheRecord token = record();
    if (!split) return {token.token_bytes, token.scale_offset, token.token_bytes};
    const int64_t data_bytes = token.token_bytes - token.scale_bytes;
    return {data_bytes, page_tokens * data_bytes, token.scale_bytes};
  }
};

inline constexpr std::array<CacheFormat, 6> kCacheFormats{{
    {"v32_fp8", CacheEncoding::kV32Fp8, false},
    {"v4_fp8_split", CacheEncoding::kV4Fp8, true},
    {"v41_fp8", CacheEncoding::kV41Fp8, false},
    {"v41_fp8_split", CacheEncoding::kV41Fp8, true},
    {"v41_fp4", CacheEncoding::kV41Fp4, false},
    {"v41_fp4_split", CacheEncoding::kV41Fp4, true},
}};

/// Null if there is none of that name.
const CacheFormat* find_cache_format(std::string_view name);

/// The same, but an unknown name fails `check`, which blames `argument` and lists the names.
const CacheFormat& parse_cache_format(const Check& check, std::string_view argument, std::string_view name);

/// Requires uint8 [blocks, P, W] with contiguous pages, which start at multiples of 4 bytes.
void check_cache_pages(const Check& check, std::string_view name, const Tensor& cache, const CacheFormat& format);

/// The scale of a group, from its amax as magnitude_bits. It is NaN if the group holds a NaN or an infinity.
NARROWS_INLINE float cache_scale(CacheEncoding encoding, uint32_t amax_bits) {
  constexpr float kFloor = 1e-4F;
  if (amax_bits >= kInfinityBits) return bits_float(kNanBits);
  const float amax = bits_float(amax_bits);
  const float limit = code_limit(cache_record(encoding).codes);
  if (encoding == CacheEncoding::kV41Fp4) return decode_e4m3(encode_e4m3(larger(amax / limit, 0x1p-9F)));
  if (encoding == CacheEncoding::kV41Fp8) return ceil_to_power_of_two(larger(amax, kFloor) / limit);
  return ceil_to_power_of_two(larger(amax / limit, kFloor));
}

NARROWS_INLINE float load_cache_scale(const CacheRecord& record, const uint8_t* scales, int group) {
  if (record.scale_dtype == DType::kFloat8E4M3) return decode_e4m3(scales[group]);
  return load_scale(scales, record.scale_dtype, group);
}

/// Dequantizes one dimension of a token, and returns the bits of the bfloat16.
NARROWS_INLINE uint16_t decode_cache_value(const CacheRecord& record, const uint8_t* data, const uint8_t* scales,
                                           int dim) {
  if (dim >= record.coded_dims) {
    return reinterpret_cast<const uint16_t*>(data + record.tail_offset)[dim - record.coded_dims];
  }
  const float code = decode(record.codes, load_code(record.codes, data, dim));
  return encode_bfloat16(code * load_cache_scale(record, scales, dim / record.group_size));
}

}  // namespace narrows
