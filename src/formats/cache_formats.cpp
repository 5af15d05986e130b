#include "formats/cache_formats.h"

#include <algorithm>

#include "core/check.h"
#include "core/sequence_check.h"

namespace narrows {

const CacheFormat* find_cache_format(std::string_view name) {
  const auto* found = std::ranges::find(kCacheFormats, name, &CacheFormat::name);
  return found == kCacheFormats.end() ? nullptr : found;
}

const CacheFormat& parse_cache_format(const Check& check, std::string_view argument, std::string_view name) {
  if (const CacheFormat* format = find_cache_format(name)) return *format;
  std::string names;
  for (const CacheFormat& format : kCacheFormats) names += concat(names.empty() ? "" : ", ", format.name);
  check.fail(argument, " must be one of ", names, ", got \"", name, '"');
}

void check_cache_pages(const Check& check, std::string_view name, const Tensor& cache, const CacheFormat& format) {
  constexpr int64_t kAlignment = 4;
  const int64_t width = format.record().token_bytes;
  check.that(cache.dtype == DType::kUInt8 && cache.rank() == 3 && cache.shape[2] == width, name,
             " must be uint8 [blocks, P, ", width, "] in the format ", format.name, ", got ", cache.dtype, ' ',
             cache.shape);
  check.that(has_dense_blocks(cache), name, " must have contiguous pages, got strides ", cache.strides);
  check.that(is_aligned(cache.data, kAlignment), name, " must start at a multiple of 4 bytes");
  check.that(cache.shape[0] <= 1 || cache.strides[0] % kAlignment == 0, "the pages of ", name,
             " must be a multiple of 4 bytes apart, got ", cache.strides[0]);
}

}  // namespace narrows
