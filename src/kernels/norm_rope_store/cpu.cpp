// A thread widens a row to float32 once, and each step then works on that copy while it is in L1.
#include "cpu/vector_formats.h"
#include "kernels/norm_rope_store/run.h"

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
  explicit RowWorker(const RowJob& job) : job_(job) {}

  void run(int64_t number) {
    RowSite place = {number / job_.heads, number % job_.heads};
    const int64_t token = place.page;
    const Floats input = job_.row(token, place.place);
    const RowFormat& format = job_.format;
    const int64_t copied = passes_bits() ? job_.columns - job_.rotation.width : 0;
    for (int64_t column = copied; column < job_.columns; column += kLanes) set(column, vector_at(input, column));
    if (job_.norm.weight.data != nullptr) normalize(number);
    if (job_.slots.numbers != nullptr) {
      const int64_t slot = job_.slots[token];
      if (!job_.slots.holds(slot)) return;
      place = job_.slots.locate(slot);
    }
    if (job_.rotation.width > 0) rotate(token);
    for (int64_t group = 0; group * format.group_size < format.coded; ++group) encode_group(place, group);
    if (format.coded == job_.columns) return;
    uint8_t* floats = format.floats.at(place);
    memcpy(floats, input.data, copied * float_bytes(input.dtype));
    for (int64_t column = format.coded + copied; column < job_.columns; column += kLanes) {
      store_tiled(floats, column, get(column));
    }
  }

 private:
  [[nodiscard]] F32 get(int64_t column) const { return simd::load<F32>(row_ + column); }
  void set(int64_t column, F32 values) { simd::store(row_ + column, values); }

  /// Whether the columns that do not rotate are stored as they came.
  [[nodiscard]] bool passes_bits() const {
    const RowFormat& format = job_.format;
    return job_.norm.weight.data == nullptr && format.coded == 0 && format.float_dtype == job_.input.dtype &&
           format.tile_stride == RowFormat::kTileBytes;
  }

  /// A vector never straddles tiles: only 16-bit floats are tiled.
  NARROWS_INLINE void store_tiled(uint8_t* floats, int64_t column, F32 values) const {
    simd::store_floats(floats + job_.format.float_offset(column), job_.format.float_dtype, 0, values);
  }

  void normalize(int64_t number) {
    const RowNorm norm = job_.norm;
    const int64_t columns = job_.columns;
    const DType dtype = job_.input.dtype;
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
    for (int64_t column = 0; column < columns && job_.normalized != nullptr; column += kLanes) {
      simd::store_floats(job_.normalized, dtype, number * columns + column, get(column));
    }
  }

  /// The loops over pairs are left to the compiler's vectorizer, which knows each instruction set's shuffles.
  void rotate(int64_t token) {
    const Rotation rotation = job_.rotation;
    const int64_t half = rotation.width / 2;
    const int64_t start = job_.columns - rotation.width;
    const int64_t second = rotation.second_entries;
    widen_entries(rotation.cos, token, cos_);
    widen_entries(rotation.sin, token, sin_);
    const float sign = rotation.sign(true);
    const auto turn_pairs = [&](int64_t step, int64_t gap, int64_t new_step, int64_t new_gap) {
      for (int64_t pair = 0; pair < half; ++pair) {
        const float a = row_[start + pair * step];
        const float b = row_[start + pair * step + gap];
        turned_[pair * new_step] = Rotation::turn(a, b, cos_[pair], -sign * sin_[pair]);
        turned_[pair * new_step + new_gap] = Rotation::turn(b, a, cos_[second + pair], sign * sin_[second + pair]);
      }
    };
    if (rotation.pairing == Pairing::kAdjacent) turn_pairs(2, 1, 2, 1);
    if (rotation.pairing == Pairing::kHalves) turn_pairs(1, half, 1, half);
    if (rotation.pairing == Pairing::kAdjacentToHalves) turn_pairs(2, 1, 1, half);
    for (int64_t column = 0; column < rotation.width; column += kLanes) {
      set(start + column, simd::rounded_lanes(job_.input.dtype, simd::load<F32>(turned_ + column)));
    }
  }

  void widen_entries(Floats table, int64_t token, float* to) const {
    const int64_t count = job_.rotation.width / 2 + job_.rotation.second_entries;
    const int64_t first = token * job_.rotation.stride;
    int64_t entry = 0;
    for (; entry + kLanes <= count; entry += kLanes) {
      simd::store(to + entry, vector_at(table, first + entry));
    }
    for (; entry < count; ++entry) to[entry] = table[first + entry];
  }

  void encode_group(RowSite place, int64_t group) const {
    const RowFormat& format = job_.format;
    const int64_t first = group * format.group_size;
    const int64_t last = smaller(first + format.group_size, format.coded);
    const float scale = format.given == nullptr ? format.derive_scale(largest(first, last)) : format.given[0];
    if (format.given == nullptr) format.write_scale(place, group, scale);
    const CodeType type = format.rule.type;
    uint8_t* codes = format.codes.at(place);
    for (int64_t column = first; column < last; column += kLanes) {
      F32 values = get(column) / scale;
      if (format.given != nullptr) values += format.given[1];
      if (format.through_float16) values = simd::rounded_lanes(DType::kFloat16, values);
      simd::store_codes(type, codes + format.code_offset(column), 0,
                        is_finite(scale) ? simd::encode_lanes(type, values, format.lowest_code()) : simd::U32{});
    }
  }

  [[nodiscard]] uint32_t largest(int64_t first, int64_t last) const {
    simd::I32 lanes = {};
    for (int64_t column = first; column < last; column += kLanes) {
      const simd::I32 sizes = simd::magnitudes(get(column));
      lanes = sizes > lanes ? sizes : lanes;
    }
    return simd::largest_lane(lanes);
  }

  const RowJob job_;
  alignas(F32) float row_[RowJob::kMaxColumns];
  alignas(F32) float turned_[RowJob::kMaxRotated];
  alignas(F32) float cos_[RowJob::kMaxRotated];
  alignas(F32) float sin_[RowJob::kMaxRotated];
};

}  // namespace

template <>
void run_rows_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const RowJob& job) {
  for_each_range(context, job.rows(), ceil_div(kElementsWorthAThread, job.columns), [&](int64_t first, int64_t last) {
    RowWorker worker(job);
    for (int64_t number = first; number < last; ++number) worker.run(number);
  });
}

}  // namespace narrows
