// A thread converts a row to float32 once, and each step then works on that copy while it is in L1.
#include "cpu/vector_formats.h"
#include "kernels/norm_rope_store/kernels.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::F32;
using simd::kLanes;

constexpr int64_t kElementsWorthAThread = 32768;

NARROWS_INLINE F32 vector_at(Floats floats, int64_t index) {
  return simd::load_floats(floats.data, floats.dtype, index);
}

class RowWorker {
 public:
  explicit RowWorker(const NormRopeStoreParams& params) : params_(params) {}

  void run(int64_t row) {
    RowCoord coord = {row / params_.heads, row % params_.heads};
    const int64_t token = coord.page;
    const Floats input = params_.row(token, coord.offset);
    const RowFormat& format = params_.format;
    const int64_t copied = copies_unrotated() ? params_.columns - params_.rope.width : 0;
    for (int64_t column = copied; column < params_.columns; column += kLanes) set(column, vector_at(input, column));
    if (params_.norm.weight.data != nullptr) normalize(row);
    if (params_.slots.data != nullptr) {
      const int64_t slot = params_.slots[token];
      if (!params_.slots.contains(slot)) return;
      coord = params_.slots.locate(slot);
    }
    if (params_.rope.width > 0) rotate(token);
    for (int64_t group = 0; group * format.group_size < format.coded; ++group) encode_group(coord, group);
    if (format.coded == params_.columns) return;
    uint8_t* floats = format.floats.at(coord);
    memcpy(floats, input.data, copied * float_bytes(input.dtype));
    for (int64_t column = format.coded + copied; column < params_.columns; column += kLanes) {
      store_tiled(floats, column, get(column));
    }
  }

 private:
  [[nodiscard]] F32 get(int64_t column) const { return simd::load<F32>(row_ + column); }
  void set(int64_t column, F32 values) { simd::store(row_ + column, values); }

  /// Whether the columns outside RoPE are stored bit for bit as they came.
  [[nodiscard]] bool copies_unrotated() const {
    const RowFormat& format = params_.format;
    return params_.norm.weight.data == nullptr && format.coded == 0 && format.float_dtype == params_.input.dtype &&
           format.tile_stride == RowFormat::kTileBytes;
  }

  /// A vector never straddles tiles: only 16-bit floats are tiled.
  NARROWS_INLINE void store_tiled(uint8_t* floats, int64_t column, F32 values) const {
    simd::store_floats(floats + params_.format.float_offset(column), params_.format.float_dtype, 0, values);
  }

  void normalize(int64_t row) {
    const RmsNorm norm = params_.norm;
    const int64_t columns = params_.columns;
    const DType dtype = params_.input.dtype;
    F32 squares = {};
    for (int64_t column = 0; column < columns; column += kLanes) squares += get(column) * get(column);
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += squares[lane];
    const float factor = norm.factor(sum, columns);
    for (int64_t column = 0; column < columns; column += kLanes) {
      F32 values = get(column) * factor * vector_at(norm.weight, column);
      if (norm.bias.data != nullptr) values += vector_at(norm.bias, column);
      set(column, norm.rounds ? simd::rounded_lanes(dtype, values) : values);
    }
    for (int64_t column = 0; column < columns && params_.normalized != nullptr; column += kLanes) {
      simd::store_floats(params_.normalized, dtype, row * columns + column, get(column));
    }
  }

  /// The loops over pairs are left to the compiler's vectorizer, which knows each instruction set's shuffles.
  void rotate(int64_t token) {
    const Rope rope = params_.rope;
    const int64_t half = rope.width / 2;
    const int64_t start = params_.columns - rope.width;
    const int64_t second = rope.second_offset;
    load_table_row(rope.cos, token, cos_);
    load_table_row(rope.sin, token, sin_);
    const float sign = rope.sign(true);
    const auto rotate_pairs = [&](int64_t step, int64_t gap, int64_t new_step, int64_t new_gap) {
      for (int64_t pair = 0; pair < half; ++pair) {
        const float a = row_[start + pair * step];
        const float b = row_[start + pair * step + gap];
        rotated_[pair * new_step] = Rope::rotate(a, b, cos_[pair], -sign * sin_[pair]);
        rotated_[pair * new_step + new_gap] = Rope::rotate(b, a, cos_[second + pair], sign * sin_[second + pair]);
      }
    };
    if (rope.style == RopeStyle::kInterleaved) rotate_pairs(2, 1, 2, 1);
    if (rope.style == RopeStyle::kNeox) rotate_pairs(1, half, 1, half);
    if (rope.style == RopeStyle::kInterleavedToNeox) rotate_pairs(2, 1, 1, half);
    for (int64_t column = 0; column < rope.width; column += kLanes) {
      set(start + column, simd::rounded_lanes(params_.input.dtype, simd::load<F32>(rotated_ + column)));
    }
  }

  void load_table_row(Floats table, int64_t token, float* to) const {
    const int64_t count = params_.rope.width / 2 + params_.rope.second_offset;
    const int64_t first = token * params_.rope.stride;
    int64_t entry = 0;
    for (; entry + kLanes <= count; entry += kLanes) {
      simd::store(to + entry, vector_at(table, first + entry));
    }
    for (; entry < count; ++entry) to[entry] = table[first + entry];
  }

  void encode_group(RowCoord coord, int64_t group) const {
    const RowFormat& format = params_.format;
    const int64_t first = group * format.group_size;
    const int64_t last = smaller(first + format.group_size, format.coded);
    const float scale = format.stores_scales() ? format.derive_scale(amax(first, last)) : format.static_scale[0];
    if (format.stores_scales()) format.write_scale(coord, group, scale);
    const CodeType type = format.rule.type;
    uint8_t* codes = format.codes.at(coord);
    for (int64_t column = first; column < last; column += kLanes) {
      F32 values = get(column) / scale;
      if (format.static_scale != nullptr) values += format.static_scale[1];
      if (format.through_float16) values = simd::rounded_lanes(DType::kFloat16, values);
      simd::store_codes(type, codes + format.code_offset(column), 0,
                        is_finite(scale) ? simd::encode_lanes(type, values, format.lowest_code()) : simd::U32{});
    }
  }

  [[nodiscard]] uint32_t amax(int64_t first, int64_t last) const {
    simd::I32 lanes = {};
    for (int64_t column = first; column < last; column += kLanes) {
      const simd::I32 magnitudes = simd::magnitudes(get(column));
      lanes = magnitudes > lanes ? magnitudes : lanes;
    }
    return simd::largest_lane(lanes);
  }

  const NormRopeStoreParams params_;
  alignas(F32) float row_[NormRopeStoreParams::kMaxColumns];
  alignas(F32) float rotated_[NormRopeStoreParams::kMaxRotated];
  alignas(F32) float cos_[NormRopeStoreParams::kMaxRotated];
  alignas(F32) float sin_[NormRopeStoreParams::kMaxRotated];
};

}  // namespace

template <>
void norm_rope_store_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const NormRopeStoreParams& params) {
  for_each_range(context, params.rows(), ceil_div(kElementsWorthAThread, params.columns),
                 [&](int64_t first, int64_t last) {
                   RowWorker worker(params);
                   for (int64_t row = first; row < last; ++row) worker.run(row);
                 });
}

}  // namespace narrows
