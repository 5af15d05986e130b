// With dynamic scales the input is read twice while it is still in cache: once for the amax, and once to encode it.
// Wide scale groups are converted one at a time. Narrow ones are converted in patches of many, with the scales expanded
// to one for each column, so that SIMD vectors stay full and no loop waits for a scale.
#include "ops/quantize/cpu/loops.h"
#include "ops/quantize/params.h"

namespace narrows {
namespace {

namespace simd = cpu::NARROWS_ISA;
using simd::kLanes;

constexpr int64_t kElementsWorthAThread = 32768;
constexpr int64_t kMaxNarrowGroup = 128;
constexpr int64_t kPatchColumns = 1024;

/// Views the tensor as one long row where it can, so that short rows fill vectors too.
QuantizeParams as_one_row(const QuantizeParams& params) {
  if (!params.groups_are_contiguous()) return params;
  const ScaleGrid& grid = params.grid;
  QuantizeParams joined = params;
  joined.grid = {.rows = 1,
                 .columns = grid.rows * grid.columns,
                 .group_columns = grid.group_rows * grid.group_columns,
                 .scale_rows = 1,
                 .scale_columns = grid.groups(),
                 .scale_column_stride = grid.scale_step()};
  return joined;
}

/// Calls body(chunk) on rectangles that cover the group, on the threads of `context`. If that is null, the group is one
/// chunk.
template <class Body>
NARROWS_INLINE void for_each_chunk(const Context* context, const ScaleGroup& group, const Body& body) {
  if (context == nullptr) return body(group);
  const int64_t height = ceil_div(kElementsWorthAThread, group.columns);
  const int64_t across = ceil_div(group.columns, kElementsWorthAThread);
  for_each_range(*context, ceil_div(group.rows, height) * across, 1, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const int64_t row = index / across * height;
      const int64_t column = index % across * kElementsWorthAThread;
      body(ScaleGroup{group.row + row, group.column + column, smaller(height, group.rows - row),
                      smaller(kElementsWorthAThread, group.columns - column), group.scale_index});
    }
  });
}

/// Uses the builtin, since std::atomic's inline functions would be compiled with this file's ISA flags.
void atomic_max(uint32_t& amax, uint32_t value) {
  uint32_t seen = 0;
  while (seen < value && !__atomic_compare_exchange_n(&amax, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

class Conversion {
 public:
  Conversion(const QuantizeParams& params, bool encodes)
      : params_(as_one_row(params)), loops_(simd::loops_for(params, encodes)) {}

  void run(const Context& context) const {
    if (params_.grid.group_columns <= kMaxNarrowGroup && params_.grid.scale_columns > 1) {
      run_patches(context);
    } else {
      run_groups(context);
    }
  }

 private:
  /// Threads take whole groups, unless there are too few of those. Then all threads work on each group.
  void run_groups(const Context& context) const {
    const ScaleGrid& grid = params_.grid;
    const int64_t elements = grid.group_rows * grid.group_columns;
    const bool splits_groups =
        elements > 2 * kElementsWorthAThread && grid.groups() < int64_t{4} * num_threads(context);
    const int64_t grain = splits_groups ? grid.groups() : ceil_div(kElementsWorthAThread, elements);
    for_each_range(context, grid.groups(), grain, [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index)
        convert_group(grid.group(index), splits_groups ? &context : nullptr);
    });
  }

  void convert_group(const ScaleGroup& group, const Context* threads) const {
    uint32_t amax = 0;
    if (params_.dynamic) {
      for_each_chunk(threads, group, [&](const ScaleGroup& chunk) { atomic_max(amax, loops_.amax(params_, chunk)); });
    }
    float scale[kLanes];
    float zero[kLanes];
    simd::store(scale, simd::broadcast(group_scale(params_, group.scale_index, amax)));
    simd::store(zero, simd::broadcast(params_.zero_point_at(group.scale_index)));
    for_each_chunk(threads, group, [&](const ScaleGroup& chunk) {
      loops_.convert(params_, chunk, {scale, 0}, {zero, 0});
    });
  }

  void run_patches(const Context& context) const {
    const ScaleGrid& grid = params_.grid;
    const int64_t groups = smaller(kPatchColumns / grid.group_columns, grid.scale_columns);
    const int64_t across = ceil_div(grid.scale_columns, groups);
    const int64_t grain = ceil_div(kElementsWorthAThread, grid.group_rows * grid.group_columns * groups);
    for_each_range(context, grid.scale_rows * across, grain, [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index) {
        ScaleGroup patch = grid.group(index / across, index % across * groups);
        patch.columns = smaller(groups * grid.group_columns, grid.columns - patch.column);
        convert_patch(patch);
      }
    });
  }

  void convert_patch(const ScaleGroup& patch) const {
    const QuantizeParams params = params_;  // A copy that no store can alias, so that the loops keep it in registers.
    const int64_t width = params.grid.group_columns;
    // A short last group is treated as a whole one, and a group's last vector may reach into the next group.
    constexpr int64_t kCapacity = kPatchColumns + kLanes;
    alignas(simd::F32) uint32_t amax[kCapacity];
    alignas(simd::F32) float scales[kCapacity];
    alignas(simd::F32) float zeros[kCapacity];
    if (params.dynamic) {
      memset(amax, 0, (round_up(patch.columns, width) + kLanes) * sizeof(uint32_t));
      loops_.column_amax(params, patch, amax);
    }
    simd::store(zeros, simd::F32{});
    int64_t index = patch.scale_index;
    for (int64_t column = 0; column < patch.columns; column += width, index += params.grid.scale_column_stride) {
      fill(scales + column, width, group_scale(params, index, params.dynamic ? max_of(amax + column, width) : 0));
      if (params.zero_point != nullptr) fill(zeros + column, width, params.zero_point_at(index));
    }
    loops_.convert(params, patch, {scales, 1}, {zeros, params.zero_point == nullptr ? 0 : 1});
  }

  /// Computes and stores a dynamic scale, or loads a static one.
  static NARROWS_INLINE float group_scale(const QuantizeParams& params, int64_t index, uint32_t amax) {
    if (!params.dynamic) return load_scale(params.scale, params.rule.dtype, index);
    const float scale = dynamic_scale(params.rule, amax);
    store_scale(params.scale, params.rule.dtype, index, scale);
    return scale;
  }

  /// Reads whole vectors, and ignores the lanes past `count`.
  static NARROWS_INLINE uint32_t max_of(const uint32_t* magnitudes, int64_t count) {
    simd::I32 lanes = {};
    for (int64_t first = 0; first < count; first += kLanes) {
      const simd::I32 wanted = bits_as<simd::I32>(simd::lane_numbers()) < static_cast<int32_t>(count - first);
      const simd::I32 next = simd::load<simd::I32>(magnitudes + first) & wanted;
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
