// With a derived scale the floats are read twice while they are still in the cache: for the largest magnitude, and to
// encode them. Wide units are converted one at a time. Narrow ones go in patches of many, with a scale for each column,
// so that vectors stay full and no loop waits for the scale before it.
#include "ops/quantize/cpu_loops.h"
#include "ops/quantize/kernels.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::kLanes;

constexpr int64_t kElementsWorthAThread = 32768;
constexpr int64_t kWidestNarrowUnit = 128;
constexpr int64_t kPatchColumns = 1024;

/// The same work as one long row, where it can be. Then short rows fill vectors too.
QuantizeParams as_one_row(const QuantizeParams& params) {
  if (!params.units_follow_on()) return params;
  const UnitGrid& grid = params.grid;
  QuantizeParams joined = params;
  joined.grid = {.rows = 1,
                 .columns = grid.rows * grid.columns,
                 .unit_columns = grid.unit_rows * grid.unit_columns,
                 .bands = 1,
                 .units_per_band = grid.units(),
                 .scale_unit_stride = grid.scale_step()};
  return joined;
}

/// Calls body(piece) on rectangles that cover the unit: on the threads of `context`, or once if that is null.
template <class Body>
NARROWS_INLINE void for_each_piece(const Context* context, const Unit& unit, const Body& body) {
  if (context == nullptr) return body(unit);
  const int64_t height = ceil_div(kElementsWorthAThread, unit.columns);
  const int64_t across = ceil_div(unit.columns, kElementsWorthAThread);
  for_each_range(*context, ceil_div(unit.rows, height) * across, 1, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const int64_t row = index / across * height;
      const int64_t column = index % across * kElementsWorthAThread;
      body(Unit{unit.row + row, unit.column + column, smaller(height, unit.rows - row),
                smaller(kElementsWorthAThread, unit.columns - column), unit.scale_index});
    }
  });
}

/// The builtin, since std::atomic's inline functions would be compiled with this file's flags.
void raise_atomically(uint32_t& largest, uint32_t value) {
  uint32_t seen = 0;
  while (seen < value &&
         !__atomic_compare_exchange_n(&largest, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

class Conversion {
 public:
  Conversion(const QuantizeParams& params, bool encodes)
      : params_(as_one_row(params)), loops_(simd::loops_for(params, encodes)) {}

  void run(const Context& context) const {
    if (params_.grid.unit_columns <= kWidestNarrowUnit && params_.grid.units_per_band > 1) {
      run_patches(context);
    } else {
      run_units(context);
    }
  }

 private:
  /// Threads take whole units, unless there are too few of them. Then they share each one.
  void run_units(const Context& context) const {
    const UnitGrid& grid = params_.grid;
    const int64_t elements = grid.unit_rows * grid.unit_columns;
    const bool shared = elements > 2 * kElementsWorthAThread && grid.units() < int64_t{4} * num_threads(context);
    const int64_t grain = shared ? grid.units() : ceil_div(kElementsWorthAThread, elements);
    for_each_range(context, grid.units(), grain, [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index) convert_unit(grid.unit(index), shared ? &context : nullptr);
    });
  }

  void convert_unit(const Unit& unit, const Context* threads) const {
    uint32_t largest = 0;
    if (params_.dynamic) {
      for_each_piece(threads, unit,
                     [&](const Unit& piece) { raise_atomically(largest, loops_.largest(params_, piece)); });
    }
    float scale[kLanes];
    float zero[kLanes];
    simd::store(scale, simd::broadcast(unit_scale(params_, unit.scale_index, largest)));
    simd::store(zero, simd::broadcast(params_.zero_point_at(unit.scale_index)));
    for_each_piece(threads, unit, [&](const Unit& piece) { loops_.convert(params_, piece, {scale, 0}, {zero, 0}); });
  }

  void run_patches(const Context& context) const {
    const UnitGrid& grid = params_.grid;
    const int64_t units = smaller(kPatchColumns / grid.unit_columns, grid.units_per_band);
    const int64_t across = ceil_div(grid.units_per_band, units);
    const int64_t grain = ceil_div(kElementsWorthAThread, grid.unit_rows * grid.unit_columns * units);
    for_each_range(context, grid.bands * across, grain, [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index) {
        Unit patch = grid.unit(index / across, index % across * units);
        patch.columns = smaller(units * grid.unit_columns, grid.columns - patch.column);
        convert_patch(patch);
      }
    });
  }

  void convert_patch(const Unit& patch) const {
    const QuantizeParams params = params_;  // A copy that no store can alias, so that the loops keep it in registers.
    const int64_t width = params.grid.unit_columns;
    // A last, short unit is treated as a whole one, and a unit's last vector may reach into the next.
    constexpr int64_t kRoom = kPatchColumns + kLanes;
    alignas(simd::F32) uint32_t largest[kRoom];
    alignas(simd::F32) float scales[kRoom];
    alignas(simd::F32) float zeros[kRoom];
    if (params.dynamic) {
      memset(largest, 0, (round_up(patch.columns, width) + kLanes) * sizeof(uint32_t));
      loops_.raise_columns(params, patch, largest);
    }
    simd::store(zeros, simd::F32{});
    int64_t index = patch.scale_index;
    for (int64_t column = 0; column < patch.columns; column += width, index += params.grid.scale_unit_stride) {
      fill(scales + column, width, unit_scale(params, index, params.dynamic ? amax(largest + column, width) : 0));
      if (params.zero_point != nullptr) fill(zeros + column, width, params.zero_point_at(index));
    }
    loops_.convert(params, patch, {scales, 1}, {zeros, params.zero_point == nullptr ? 0 : 1});
  }

  /// Derives and stores the scale, or else loads it.
  static NARROWS_INLINE float unit_scale(const QuantizeParams& params, int64_t index, uint32_t largest) {
    if (!params.dynamic) return load_scale(params.scale, params.rule.dtype, index);
    const float scale = dynamic_scale(params.rule, largest);
    store_scale(params.scale, params.rule.dtype, index, scale);
    return scale;
  }

  /// Reads whole vectors, and ignores the lanes past `count`.
  static NARROWS_INLINE uint32_t amax(const uint32_t* sizes, int64_t count) {
    simd::I32 lanes = {};
    for (int64_t first = 0; first < count; first += kLanes) {
      const simd::I32 wanted = bits_as<simd::I32>(simd::lane_numbers()) < static_cast<int32_t>(count - first);
      const simd::I32 next = simd::load<simd::I32>(sizes + first) & wanted;
      lanes = next > lanes ? next : lanes;
    }
    return simd::largest_lane(lanes);
  }

  /// Writes whole vectors.
  static NARROWS_INLINE void fill(float* to, int64_t count, float value) {
    for (int64_t first = 0; first < count; first += kLanes) simd::store(to + first, simd::broadcast(value));
  }

  QuantizeParams params_;
  simd::LoopTable loops_;
};

}  // namespace

template <>
void quantize_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const QuantizeParams& params) {
  Conversion(params, true).run(context);
}

template <>
void dequantize_cpu<cpu::Isa::NARROWS_ISA>(const Context& context, const QuantizeParams& params) {
  Conversion(params, false).run(context);
}

}  // namespace narrows
