// How rows of floats are encoded and addressed when they are stored: in a paged cache, as a GEMM operand, or as a plain
// tensor.
#pragma once

#include <cstdint>

#include "core/fast_divmod.h"
#include "formats/cache_formats.h"

namespace narrows {

/// size_of for a float type, on the GPU too.
NARROWS_INLINE constexpr int64_t float_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

/// Addresses a row. In a paged cache these are the page and the token's offset in it. In a [tokens, heads, columns]
/// tensor they are the token and the head.
struct RowCoord {
  int64_t page = 0;
  int64_t offset = 0;
};

/// The address of one part of every row: its codes, its scales or its floats. Strides are in bytes.
struct RowPlane {
  uint8_t* data = nullptr;
  int64_t page_stride = 0;
  int64_t offset_stride = 0;

  [[nodiscard]] NARROWS_INLINE uint8_t* at(RowCoord row) const {
    return data + row.page * page_stride + row.offset * offset_stride;
  }
};

/// Takes the first two axes of `tensor` as the page and the offset, starting `offset` bytes into each row.
RowPlane plane_of(const Tensor& tensor, int64_t offset = 0);

/// A slot mapping, and the geometry of the paged cache that it points into.
struct Slots {
  const void* data = nullptr;
  bool is_int64 = false;  // Otherwise int32.
  int64_t capacity = 0;
  FastDivmod page_size{1};

  [[nodiscard]] NARROWS_INLINE int64_t operator[](int64_t index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }

  [[nodiscard]] NARROWS_INLINE bool contains(int64_t slot) const {
    return static_cast<uint64_t>(slot) < static_cast<uint64_t>(capacity);
  }

  [[nodiscard]] NARROWS_INLINE RowCoord locate(int64_t slot) const {
    const int64_t page = slot <= INT32_MAX ? page_size.divide(static_cast<int>(slot)) : slot / page_size.value();
    return {page, slot - page * page_size.value()};
  }
};

/// `slot_mapping` is contiguous, and `cache` has passed check_pages.
Slots slots_of(const Tensor& slot_mapping, const Tensor& cache);

/// Requires [blocks, P, W] with contiguous pages.
void check_pages(const Check& check, std::string_view name, const Tensor& cache);

/// The first `coded` columns of a row are quantized, with one scale for each `group_size` of them. The others are
/// stored as floats.
struct RowFormat {
  static constexpr int64_t kTileBytes = 32;

  int64_t coded = 0;
  int64_t group_size = 1;
  /// Scales follow `rule`, unless `cache` names a KV-cache format, which has its own rule and may use E4M3 scales.
  ScaleRule rule;
  CacheEncoding cache = CacheEncoding::kPlain;
  /// For static int8 quantization: the scale and then the zero point of all rows. through_float16 must be set, and
  /// `scales` may be null. Null for dynamic quantization.
  const float* static_scale = nullptr;
  /// For int8: round each quotient to float16 before rounding it to an integer, as Ascend's kernels do.
  bool through_float16 = false;
  DType float_dtype = DType::kBFloat16;

  RowPlane codes;
  RowPlane scales;
  RowPlane floats;
  /// The bytes between a row's consecutive scales, and between its consecutive tiles of kTileBytes. Tiles are adjacent
  /// except in the NZ cache layout.
  int64_t scale_stride = 0;
  int64_t tile_stride = kTileBytes;

  /// The offset of byte `index` of a row's codes or floats.
  [[nodiscard]] NARROWS_INLINE int64_t tiled(uint64_t index) const {
    return static_cast<int64_t>(index / kTileBytes) * tile_stride + static_cast<int64_t>(index % kTileBytes);
  }

  [[nodiscard]] NARROWS_INLINE int64_t code_offset(uint64_t column) const {
    return tiled(codes_per_byte(rule.type) == 1 ? column : column / 2);
  }

  [[nodiscard]] NARROWS_INLINE int64_t float_offset(int64_t column) const {
    return tiled((column - coded) * float_bytes(float_dtype));
  }

  [[nodiscard]] NARROWS_INLINE bool stores_scales() const { return static_scale == nullptr || scales.data != nullptr; }

  /// The scale of a group, from its amax as magnitude_bits. If the scale is not finite, the group's codes are zero. A
  /// static scale becomes NaN too if the group is not finite, since int8 codes could not pass that on.
  [[nodiscard]] NARROWS_INLINE float derive_scale(uint32_t amax_bits) const {
    if (static_scale != nullptr) return amax_bits < kInfinityBits ? static_scale[0] : bits_float(kNanBits);
    return cache == CacheEncoding::kPlain ? dynamic_scale(rule, amax_bits) : cache_scale(cache, amax_bits);
  }

  /// The `lowest` argument of encode().
  [[nodiscard]] NARROWS_INLINE float lowest_code() const { return static_scale == nullptr ? -127 : -128; }

  NARROWS_INLINE void write_scale(RowCoord row, int64_t group, float scale) const {
    uint8_t* to = scales.at(row) + group * scale_stride;
    if (rule.dtype == DType::kFloat8E4M3) {
      *to = encode_e4m3(scale);
    } else {
      store_scale(to, rule.dtype, 0, scale);
    }
  }

  [[nodiscard]] NARROWS_INLINE float read_scale(RowCoord row, int64_t group) const {
    const uint8_t* from = scales.at(row) + group * scale_stride;
    return rule.dtype == DType::kFloat8E4M3 ? decode_e4m3(*from) : load_scale(from, rule.dtype, 0);
  }
};

/// The rows of a float tensor, from column `first` on.
RowFormat float_rows(const Tensor& tensor, int64_t first = 0);

/// Calls fix(field, value) for each field of `format` that a KV-cache encoding determines.
template <class Fix>
NARROWS_INLINE void for_each_encoding_field(RowFormat& format, CacheEncoding encoding, Fix fix) {
  const CacheRecord record = cache_record(encoding);
  fix(format.cache, encoding);
  fix(format.coded, record.coded_dims);
  fix(format.group_size, record.group_size);
  fix(format.rule.type, record.codes);
  fix(format.rule.dtype, record.scale_dtype);
  fix(format.rule.round_up, record.scale_dtype != DType::kFloat8E4M3);
  fix(format.scale_stride, record.scale_dtype == DType::kFloat32 ? 4 : 1);
}

/// A `fix` callback that assigns the value. A kernel assigns the value that the field already has, which turns a
/// run-time parameter into a compile-time constant.
struct SetField {
  template <class Field, class Value>
  NARROWS_INLINE void operator()(Field& field, Value value) const {
    field = value;
  }
};

/// The tokens of a cache that has passed check_cache_pages.
RowFormat cache_rows(const Tensor& cache, const CacheFormat& format);

}  // namespace narrows
