// The kernels of read_cache, and its definition an element at a time. All give the same values.
#pragma once

#include "cpu/dispatch.h"
#include "kernels/norm_rope_store/job.h"
#include "runtime/device_call.h"

namespace narrows {

struct ReadParams {
  RowFormat format;  // Not tiled.
  Slots slots;
  int64_t rows = 0;
  int64_t columns = 0;
  uint8_t* out = nullptr;  // Contiguous, of format.float_dtype.

  /// What the fast kernels need. Then no piece straddles a group either.
  [[nodiscard]] bool divides_into_pieces() const {
    return columns % RowJob::kPiece == 0 && rows * columns / RowJob::kPiece <= INT32_MAX / 2 && columns <= INT32_MAX;
  }
};

struct ReferenceRead {
  ReadParams params;

  NARROWS_INLINE void operator()(int64_t index) const {
    const int64_t slot = params.slots[index / params.columns];
    const float value = params.slots.holds(slot) ? decoded(params.slots.locate(slot), index % params.columns) : 0;
    store_float(params.out, params.format.float_dtype, index, value);
  }

  [[nodiscard]] NARROWS_INLINE float decoded(RowSite place, int64_t column) const {
    const RowFormat& format = params.format;
    if (column >= format.coded) return load_float(format.floats.at(place), format.float_dtype, column - format.coded);
    const float code = decode(format.rule.type, load_code(format.rule.type, format.codes.at(place), column));
    return code * format.read_scale(place, column / format.group_size);
  }
};

template <cpu::Isa kIsa>
void read_cache_cpu(const Context& context, const ReadParams& params);
void read_cache_sm90(const DeviceCall& call, const ReadParams& params);

}  // namespace narrows
