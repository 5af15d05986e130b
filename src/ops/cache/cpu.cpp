#include "cpu/vector_formats.h"
#include "ops/cache/params.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;

constexpr int64_t kElementsWorthAThread = 32768;

NARROWS_INLINE void decode_row(const RowFormat& format, RowCoord coord, uint8_t* out) {
  const CodeType type = format.rule.type;
  const uint8_t* codes = format.codes.at(coord);
  for (int64_t group = 0, column = 0; column < format.coded; ++group) {
    const float scale = format.read_scale(coord, group);
    for (const int64_t last = column + format.group_size; column < last; column += simd::kLanes) {
      simd::store_floats(out, DType::kBFloat16, column,
                         simd::decode_lanes(type, simd::load_codes(type, codes, column)) * scale);
    }
  }
}

void read_rows(const ReadParams params, int64_t first, int64_t last) {
  const RowFormat& format = params.format;
  const int64_t bytes = float_bytes(format.float_dtype);
  for (int64_t row = first; row < last; ++row) {
    uint8_t* out = params.out + row * params.columns * bytes;
    const int64_t slot = params.slots[row];
    if (!params.slots.contains(slot)) {
      memset(out, 0, params.columns * bytes);
      continue;
    }
    const RowCoord coord = params.slots.locate(slot);
    if (format.coded > 0) decode_row(format, coord, out);
    if (format.coded < params.columns) {
      memcpy(out + format.coded * bytes, format.floats.at(coord), (params.columns - format.coded) * bytes);
    }
  }
}

}  // namespace

template <>
void read_cache_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const ReadParams& params) {
  for_each_range(context, params.rows, ceil_div(kElementsWorthAThread, params.columns),
                 [&](int64_t first, int64_t last) { read_rows(params, first, last); });
}

}  // namespace narrows
