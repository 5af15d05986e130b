// The scalar reference of read_cache, for either device. Each call computes one output element.
#pragma once

#include "ops/cache/params.h"

namespace narrows {

struct ReferenceRead {
  ReadParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t slot = params.slots[index / params.columns];
    const float value = params.slots.contains(slot) ? decoded(params.slots.locate(slot), index % params.columns) : 0;
    store_float(params.out, params.format.float_dtype, index, value);
  }

  [[nodiscard]] NARROWS_INLINE float decoded(RowCoord coord, int64_t column) const {
    const RowFormat& format = params.format;
    if (column >= format.coded) return load_float(format.floats.at(coord), format.float_dtype, column - format.coded);
    const float code = decode(format.rule.type, load_code(format.rule.type, format.codes.at(coord), column));
    return code * format.read_scale(coord, column / format.group_size);
  }
};

}  // namespace narrows
