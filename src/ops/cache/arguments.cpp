#include "ops/cache/arguments.h"

#include <array>

#include "core/sequence_check.h"
#include "core/views.h"

namespace narrows {
namespace {

constexpr std::array kKeyTypes = {CodeType::kInt8, CodeType::kFp8, CodeType::kHiFloat8, CodeType::kMxFp8,
                                  CodeType::kMxFp4};

std::optional<CodeType> find_key_type(std::string_view name) {
  for (const CodeType type : kKeyTypes) {
    if (code_type_name(type) == name) return type;
  }
  return std::nullopt;
}

[[noreturn]] void refuse_format(const Check& check, std::string_view name) {
  std::string names;
  for (const CacheFormat& format : kCacheFormats) names += concat(format.name, ", ");
  for (const CodeType type : kKeyTypes) names += concat(code_type_name(type), ", ");
  check.fail("format must be one of ", names, "or unset for a float cache, got '", name, "'");
}

RowFormat key_rows(const Check& check, const PagedCache& paged, CodeType type) {
  const Tensor& cache = paged.cache;
  check.dtype("cache", cache, {values_dtype(type)});
  check.that(paged.scale_cache.has_value(), "scale_cache must be given for the format ", *paged.format);
  const Tensor& scales = *paged.scale_cache;
  const int64_t columns = cache.shape[2] * codes_per_byte(type);
  if (is_mx(type)) {
    check.that(columns % kMxBlock == 0, "the rows of cache must hold a multiple of 32 codes for ", *paged.format,
               ", got ", columns);
    check.dtype("scale_cache", scales, {DType::kUInt8, DType::kFloat8E8M0});
    check.shape("scale_cache", scales, replace_last(cache.shape, 1, {columns / kMxBlock}));
  } else {
    check.dtype("scale_cache", scales, {DType::kFloat32, DType::kFloat16});
    check.shape("scale_cache", scales, replace_last(cache.shape, 1));
  }
  check.device("scale_cache", scales, cache.device);
  check.that(has_dense_blocks(scales), "scale_cache must have contiguous pages, got strides ", scales.strides);
  check.that(is_aligned(scales.data, size_of(scales.dtype)),
             "scale_cache must start at a multiple of its element size");
  return {.coded = columns,
          .group_size = is_mx(type) ? kMxBlock : columns,
          .rule = {type, is_mx(type) ? DType::kUInt8 : scales.dtype, is_mx(type)},
          .codes = plane_of(cache),
          .scales = plane_of(scales),
          .floats = {},
          .scale_stride = size_of(scales.dtype)};
}

}  // namespace

void check_angles(const Check& check, const RopeAngles& angles, const Tensor& x) {
  const Shape& shape = angles.cos.shape;
  check.dtype("cos", angles.cos, {DType::kFloat32});
  check.dtype("sin", angles.sin, {DType::kFloat32});
  check.that(shape.rank() == 2 && shape[0] == x.shape[0] && shape[1] <= x.shape[-1] / 2, "cos must be [", x.shape[0],
             ", R / 2] with R at most ", x.shape[-1], ", got ", shape);
  check.shape("sin", angles.sin, shape);
  check.device("cos", angles.cos, x.device);
  check.device("sin", angles.sin, x.device);
}

Rope rope_of(const DeviceCall& call, RopeAngles& angles) {
  if (!has_dense_rows(angles.cos) || angles.sin.strides != angles.cos.strides) {
    angles.cos = call.contiguous(angles.cos);
    angles.sin = call.contiguous(angles.sin);
  }
  return {.width = 2 * angles.cos.shape[1],
          .style = angles.interleaved ? RopeStyle::kInterleaved : RopeStyle::kNeox,
          .cos = {angles.cos.data},
          .sin = {angles.sin.data},
          .stride = row_stride(angles.cos).value_or(0)};
}

RowFormat checked_format(const Check& check, const PagedCache& paged) {
  const CacheFormat* attention = paged.format ? find_cache_format(*paged.format) : nullptr;
  const std::optional<CodeType> key_type = paged.format ? find_key_type(*paged.format) : std::nullopt;
  if (paged.format && attention == nullptr && !key_type) refuse_format(check, *paged.format);
  check_pages(check, "cache", paged.cache);
  if (key_type) return key_rows(check, paged, *key_type);
  check.that(!paged.scale_cache, "scale_cache is for the formats of index keys only, got it with ",
             paged.format.value_or("no format"));
  if (attention == nullptr) {
    check.floating("a cache with no format", paged.cache);
    return float_rows(paged.cache);
  }
  check_cache_pages(check, "cache", paged.cache, *attention);
  return cache_rows(paged.cache, *attention);
}

int64_t cache_row_size(std::optional<std::string_view> format, int64_t width) {
  if (!format) return width;
  if (const CacheFormat* attention = find_cache_format(*format)) return attention->record().dims;
  return width * codes_per_byte(find_key_type(*format).value_or(CodeType::kInt8));
}

}  // namespace narrows
