#include "formats/row_format.h"

#include "core/check.h"
#include "core/sequence_check.h"

namespace narrows {

RowPlane plane_of(const Tensor& tensor, int64_t offset) {
  const int64_t bytes = size_of(tensor.dtype);
  return {static_cast<uint8_t*>(tensor.data) + offset, tensor.strides[0] * bytes,
          tensor.rank() > 1 ? tensor.strides[1] * bytes : 0};
}

Slots slots_of(const Tensor& slot_mapping, const Tensor& cache) {
  return {slot_mapping.data, slot_mapping.dtype == DType::kInt64, cache.shape[0] * cache.shape[1],
          FastDivmod(static_cast<int>(cache.shape[1]))};
}

void check_pages(const Check& check, std::string_view name, const Tensor& cache) {
  check.that(cache.rank() == 3 && cache.shape[1] >= 1 && cache.shape[1] <= INT32_MAX && cache.shape[2] >= 1, name,
             " must be [blocks, page size, width] with a page size from 1 to 2^31 - 1 and a width of at least 1, got ",
             cache.shape);
  check.that(has_dense_blocks(cache), name, " must have contiguous pages, got strides ", cache.strides);
}

RowFormat float_rows(const Tensor& tensor, int64_t first) {
  RowFormat rows;
  rows.float_dtype = tensor.dtype;
  rows.floats = plane_of(tensor, first * size_of(tensor.dtype));
  return rows;
}

RowFormat cache_rows(const Tensor& cache, const CacheFormat& format) {
  const CacheRecord record = format.record();
  const PageLayout page = format.layout(cache.shape[1]);
  const auto plane = [&](int64_t offset, int64_t stride) {
    return RowPlane{static_cast<uint8_t*>(cache.data) + offset, cache.strides[0], stride};
  };
  RowFormat rows;
  for_each_encoding_field(rows, format.encoding, SetField());
  rows.codes = plane(0, page.data_stride);
  rows.scales = plane(page.scale_start, page.scale_stride);
  rows.floats = plane(record.tail_offset, page.data_stride);
  return rows;
}

}  // namespace narrows
