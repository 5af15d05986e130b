// How rows of floats are stored, and where: in a cache, as the operand of a matrix product, or as plain results.
#pragma once

#include <cstdint>

#include "core/fast_divmod.h"
#include "formats/cache_formats.h"

namespace narrows {

/// size_of for a float type, on the GPU too.
NARROWS_INLINE constexpr int64_t float_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

/// A page of a cache and a place in it, or else a token and a head.
struct RowSite {
  int64_t page = 0;
  int64_t place = 0;
};

/// One part of every row. Strides count bytes.
struct RowPlane {
  uint8_t* data = nullptr;
  int64_t page_stride = 0;
  int64_t place_stride = 0;

  [[nodiscard]] NARROWS_INLINE uint8_t* at(RowSite row) const {
    return data + row.page * page_stride + row.place * place_stride;
  }
};

/// The first two axes of `tensor` as pages and places, from `offset` bytes into each row.
RowPlane plane_of(const Tensor& tensor, int64_t offset = 0);

/// A list of slots, and the pages that they number.
struct Slots {
  const void* numbers = nullptr;
  bool wide = false;  // int64, and not int32.
  int64_t capacity = 0;
  FastDivmod page_size{1};

  [[nodiscard]] NARROWS_INLINE int64_t operator[](int64_t index) const {
    return wide ? static_cast<const int64_t*>(numbers)[index] : static_cast<const int32_t*>(numbers)[index];
  }

  [[nodiscard]] NARROWS_INLINE bool holds(int64_t slot) const {
    return static_cast<uint64_t>(slot) < static_cast<uint64_t>(capacity);
  }

  [[nodiscard]] NARROWS_INLINE RowSite locate(int64_t slot) const {
    const int64_t page = slot <= INT32_MAX ? page_size.divide(static_cast<int>(slot)) : slot / page_size.value();
    return {page, slot - page * page_size.value()};
  }
};

/// `numbers` is contiguous, and `cache` has passed check_pages.
Slots slots_of(const Tensor& numbers, const Tensor& cache);

/// Requires [blocks, P, W] with contiguous pages.
void check_pages(const Check& check, std::string_view name, const Tensor& cache);

/// The first `coded` columns of a row are codes, with a scale for each group. The others are floats.
struct RowFormat {
  static constexpr int64_t kTileBytes = 32;

  int64_t coded = 0;
  int64_t group_size = 1;
  /// Scales follow `rule`, unless `cache` names an attention cache's own. Those may be E4M3 too.
  ScaleRule rule;
  CacheEncoding cache = CacheEncoding::kPlain;
  /// For int8: null, or the scale and the zero point of all rows. Then no scale is stored, and through_float16 is set.
  const float* given = nullptr;
  /// For int8: a quotient is rounded to float16 on its way to an integer, as on Ascend.
  bool through_float16 = false;
  DType float_dtype = DType::kBFloat16;

  RowPlane codes;
  RowPlane scales;
  RowPlane floats;
  /// The bytes from each scale of a row to the next, and from each kTileBytes of its codes or floats to the next.
  int64_t scale_stride = 0;
  int64_t tile_stride = kTileBytes;

  /// Where byte number `index` of a row's codes or floats lies.
  [[nodiscard]] NARROWS_INLINE int64_t tiled(uint64_t index) const {
    return static_cast<int64_t>(index / kTileBytes) * tile_stride + static_cast<int64_t>(index % kTileBytes);
  }

  [[nodiscard]] NARROWS_INLINE int64_t code_offset(uint64_t column) const {
    return tiled(codes_per_byte(rule.type) == 1 ? column : column / 2);
  }

  [[nodiscard]] NARROWS_INLINE int64_t float_offset(int64_t column) const {
    return tiled((column - coded) * float_bytes(float_dtype));
  }

  /// The scale of a group, given the largest of its magnitude_bits. Unless it is finite, the group's codes are zero.
  [[nodiscard]] NARROWS_INLINE float derive_scale(uint32_t largest_bits) const {
    return cache == CacheEncoding::kPlain ? dynamic_scale(rule, largest_bits) : cache_scale(cache, largest_bits);
  }

  /// The `lowest` argument of encode().
  [[nodiscard]] NARROWS_INLINE float lowest_code() const { return given == nullptr ? -127 : -128; }

  NARROWS_INLINE void write_scale(RowSite row, int64_t group, float scale) const {
    uint8_t* to = scales.at(row) + group * scale_stride;
    if (rule.dtype == DType::kFloat8E4M3) {
      *to = encode_e4m3(scale);
    } else {
      store_scale(to, rule.dtype, 0, scale);
    }
  }

  [[nodiscard]] NARROWS_INLINE float read_scale(RowSite row, int64_t group) const {
    const uint8_t* from = scales.at(row) + group * scale_stride;
    return rule.dtype == DType::kFloat8E4M3 ? decode_e4m3(*from) : load_scale(from, rule.dtype, 0);
  }
};

/// The rows of a float tensor, from column `first` on.
RowFormat float_rows(const Tensor& tensor, int64_t first = 0);

/// Calls fact(field, value) for each field of `format` that an attention cache's encoding decides.
template <class Fact>
NARROWS_INLINE void state_encoding(RowFormat& format, CacheEncoding encoding, Fact fact) {
  const CacheRecord record = cache_record(encoding);
  fact(format.cache, encoding);
  fact(format.coded, record.coded_dims);
  fact(format.group_size, record.group_size);
  fact(format.rule.type, record.codes);
  fact(format.rule.dtype, record.scale_dtype);
  fact(format.rule.round_up, record.scale_dtype != DType::kFloat8E4M3);
  fact(format.scale_stride, record.scale_dtype == DType::kFloat32 ? 4 : 1);
}

/// Sets a field. A kernel does so with the value that the field has already, which the compiler can then fold.
struct AssumeFact {
  template <class Field, class Value>
  NARROWS_INLINE void operator()(Field& field, Value value) const {
    field = value;
  }
};

/// The tokens of a cache that has passed check_cache_pages.
RowFormat cache_rows(const Tensor& cache, const CacheFormat& format);

}  // namespace narrows
