#include <algorithm>
#include <span>
#include <vector>

#include "core/views.h"
#include "formats/scale_types.h"
#include "formats/schemes.h"
#include "narrows/detail/weighted_search.h"
#include "ops/weight/common.h"
#include "ops/weight/search_cpu.h"

namespace narrows {
namespace {

constexpr Check kCheck("quantize_weight");

constexpr std::string_view kNotFinite = "w must be finite, got a NaN or an infinity";

template <class Search>
void run_search(const DeviceCall& call, const Search& search, int64_t groups, int64_t group_size) {
  if (call.on_gpu() || call.is_dry_run()) return call.for_each_index(groups, group_size, search);
  constexpr int64_t kElementsWorthAThread = 4096;
  cpu::with_current_isa([&](auto isa) {
    for_each_range(call.context(), groups, ceil_div(kElementsWorthAThread, group_size),
                   [&](int64_t first, int64_t last) { search_groups<decltype(isa)::value>(search, first, last); });
  });
}

WeightParts quantize_to_int4(const DeviceCall& call, const Tensor& w, std::optional<int64_t> group_size,
                             const std::optional<Tensor>& importance) {
  const Tensor dense = call.dense_rows(w);
  const Tensor by_column = importance ? call.contiguous(*importance, DType::kFloat32) : Tensor();
  const int64_t columns = w.shape[-1];
  WeightParts parts;
  parts.values = call.scratch(DType::kInt8, w.shape);
  parts.scale = call.scratch(DType::kFloat32, replace_last(w.shape, 1));
  if (group_size) parts.group_scale = call.scratch(DType::kFloat32, replace_last(w.shape, 1, {columns / *group_size}));
  const FloatRows rows{dense.data, dense.dtype, row_stride(dense).value_or(0), columns};
  const SearchInt4Group search{
      .w = rows,
      .group_size = group_size.value_or(columns),
      .importance = static_cast<const float*>(by_column.data),
      .values = static_cast<int8_t*>(parts.values.data),
      .scale = static_cast<float*>(parts.scale.data),
      .group_scale = parts.group_scale ? static_cast<float*>(parts.group_scale->data) : nullptr};
  call.for_each_index(count_rows(w.shape), columns, Int4RowScale{rows, search.scale});
  run_search(call, search, w.numel() / search.group_size, search.group_size);
  // Calibration chooses other codes, for which this would not hold.
  if (!importance) call.for_each_index(count_rows(w.shape), columns, UnbiasInt4Row{search});
  return parts;
}

/// The 16-bit type of the weight, which a checkpoint gives its scales too. Scales of float32 weights suit both types,
/// unless float16 could not hold the matrix.
ScaleGrid sixteen_bit_grid(DType dtype, float matrix_amax) {
  if (dtype == DType::kFloat16) return {10, 0x1p-24F, 0x1p-24F, 0x1.FFCp15F};
  if (dtype == DType::kFloat32 && matrix_amax >= 0x1p-14F && matrix_amax <= 0x1.FFCp15F) {
    return {7, 0x1p-24F, 0x1p-24F, 0x1.FEp15F};
  }
  return {7, 0x1p-126F, 0x1p-126F, 0x1.FEp127F};
}

RowRule row_rule(const WeightSpec& spec, DType dtype, float row_amax, float matrix_amax) {
  const auto unclipped = [&](float amax) {
    return ceil_to_power_of_two(larger(amax / code_limit(spec.type), 0x1p-126F));
  };
  if (spec.groups.scale_type == ScaleType::kE4M3) {
    // A power of two has an exact reciprocal, and lets matrices be brought to one global scale. No group scale is
    // subnormal, which the Marlin kernel would misread.
    return {larger(unclipped(matrix_amax / 448), 0x1p-100F), {3, 0x1p-9F, 0x1p-6F, 448}};
  }
  // A row's group scales stay within the range that the usual packed form holds.
  const bool is_e8m0 = spec.groups.scale_type == ScaleType::kE8M0;
  ScaleGrid grid = is_e8m0 ? ScaleGrid{0, 0x1p-126F, 0x1p-126F, 0x1p127F} : sixteen_bit_grid(dtype, matrix_amax);
  grid.lowest = grid.quantum =
      larger(grid.quantum, unclipped(row_amax) * power_of_two(is_e8m0 ? -kMaxShiftInFp8 : -28));
  return {1, grid};
}

/// Refuses a weight that is not finite.
std::vector<RowRule> row_rules(const DeviceCall& call, const FloatRows& rows, const Shape& shape,
                               const WeightSpec& spec) {
  const Tensor found = call.scratch(DType::kFloat32, {count_rows(shape)});
  call.for_each_index(found.numel(), rows.columns, RowAmax{rows, static_cast<float*>(found.data)});
  const std::vector<float> amax = read_floats(call, found);
  std::vector<RowRule> rules;
  for (auto matrix = amax.begin(); matrix != amax.end(); matrix += shape[-2]) {
    const float matrix_amax = *std::max_element(matrix, matrix + shape[-2]);
    for (const float row_amax : std::span(matrix, shape[-2])) {
      kCheck.that(is_finite(row_amax), kNotFinite);
      rules.push_back(row_rule(spec, rows.dtype, row_amax, matrix_amax));
    }
  }
  return rules;
}

WeightParts quantize_by_group(const DeviceCall& call, const Tensor& w, const WeightSpec& spec,
                              std::optional<int64_t> group_size, bool zero_points,
                              const std::optional<Tensor>& importance) {
  const Tensor dense = call.dense_rows(w);
  const Tensor by_column = importance ? call.contiguous(*importance, DType::kFloat32) : Tensor();
  const int64_t columns = w.shape[-1];
  const FloatRows rows{dense.data, dense.dtype, row_stride(dense).value_or(0), columns};
  const std::vector<RowRule> rules = row_rules(call, rows, w.shape, spec);
  const Tensor device_rules = call.scratch(DType::kUInt8, {std::ssize(rules) * int64_t{sizeof(RowRule)}});
  call.write(rules.data(), device_rules.numel(), device_rules.data);

  WeightParts parts;
  parts.values = call.scratch(DType::kInt8, w.shape);
  parts.scale = call.scratch(DType::kFloat32, replace_last(w.shape, 1));
  if (group_size) {
    parts.group_scale = call.scratch(DType::kFloat32, replace_last(w.shape, 1, {columns / *group_size}));
    if (zero_points) parts.zero_point = call.scratch(DType::kInt8, parts.group_scale->shape);
    std::vector<float> scales(rules.size());
    std::transform(rules.begin(), rules.end(), scales.begin(), [](const RowRule& rule) { return rule.scale; });
    call.write(scales.data(), std::ssize(scales) * size_of(DType::kFloat32), parts.scale.data);
  }
  const GroupJob job{.w = rows,
                     .group_size = group_size.value_or(columns),
                     .rules = static_cast<const RowRule*>(device_rules.data),
                     .importance = static_cast<const float*>(by_column.data),
                     .values = static_cast<int8_t*>(parts.values.data),
                     .group_scale = static_cast<float*>(parts.group_scale.value_or(parts.scale).data),
                     .zero_point = parts.zero_point ? static_cast<int8_t*>(parts.zero_point->data) : nullptr};
  const int64_t groups = w.numel() / job.group_size;
  if (spec.type == CodeType::kInt8) {
    call.for_each_index(groups, job.group_size, QuantizeGroup<CodeType::kInt8>{job});
  } else if (spec.type == CodeType::kInt4) {
    run_search(call, QuantizeGroup<CodeType::kInt4>{job}, groups, job.group_size);
    if (!importance) call.for_each_index(std::ssize(rules), columns, UnbiasGroupScales{job});
  } else {
    run_search(call, QuantizeGroup<CodeType::kMxFp4>{job}, groups, job.group_size);
  }
  return parts;
}

WeightParts quantize_to_mxfp8(const DeviceCall& call, const Tensor& w) {
  const CodeFormat format{CodeType::kMxFp8, std::nullopt};
  WeightParts parts;
  parts.values = call.scratch(DType::kFloat8E4M3, w.shape);
  parts.group_scale = call.scratch(DType::kUInt8, scale_shape(format, w.shape));
  quantize(call.context(), w, format, parts.values, *parts.group_scale, /*round_scale_up=*/true);
  parts.group_scale->dtype = DType::kFloat8E8M0;
  kCheck.that(all_finite(call, *parts.group_scale), kNotFinite);
  constexpr float kOne = 1;
  parts.scale = call.scratch(DType::kFloat32, {});
  call.write(&kOne, sizeof(kOne), parts.scale.data);
  return parts;
}

WeightParts quantize_by_block(const DeviceCall& call, const Tensor& w, const WeightSpec& spec) {
  // One scale for each expert is one tile for each matrix.
  const bool per_tensor = spec.block.kind == Granularity::Kind::kTensor;
  const CodeFormat format{spec.type, per_tensor ? Granularity::tile(w.shape[-2], w.shape[-1]) : spec.block};
  WeightParts parts;
  parts.values = call.scratch(values_dtype(format.type), w.shape);
  parts.scale = call.scratch(DType::kFloat32, scale_shape(format, w.shape));
  quantize(call.context(), w, format, parts.values, parts.scale);
  if (per_tensor) parts.scale = reshape(parts.scale, replace_last(w.shape, 2));
  return parts;
}

/// The size that the scheme uses, which is unset if the weight has no groups.
std::optional<int64_t> checked_group_size(Scheme scheme, std::optional<int64_t> asked, int64_t columns) {
  const GroupSpec& groups = describe(scheme).weight.groups;
  if (!groups.exist()) return std::nullopt;
  if (groups.min_size == groups.max_size) {
    kCheck.that(columns % groups.min_size == 0, "K must be a multiple of ", groups.min_size, " for ",
                scheme_name(scheme), ", got ", columns);
    return groups.min_size;
  }
  if (asked) {
    kCheck.that(groups.allow(*asked), "group_size must be ", list_group_sizes(groups), ", got ", *asked);
    kCheck.that(columns % *asked == 0, "group_size must divide K = ", columns, ", got ", *asked);
  }
  return asked;
}

}  // namespace

QuantizedWeight quantize_weight(const Context& context, const Tensor& w, Scheme scheme,
                                std::optional<int64_t> group_size, bool zero_points) {
  return detail::quantize_weighted(context, w, scheme, group_size, zero_points, std::nullopt);
}

QuantizedWeight detail::quantize_weighted(const Context& context, const Tensor& w, Scheme scheme,
                                          std::optional<int64_t> group_size, bool zero_points,
                                          const std::optional<Tensor>& importance) {
  const WeightSpec& spec = describe(scheme).weight;
  kCheck.that(!describe(scheme).activation.is_static, "scheme ", scheme_name(scheme),
              " needs calibration data; give that to quantize_model or `narrows quantize`, give its scales to "
              "pack_weight, or use w8a8_dynamic");
  kCheck.floating("w", w);
  check_weight_shape(kCheck, "w", w.shape);
  group_size = checked_group_size(scheme, group_size, w.shape[-1]);
  if (zero_points) {
    kCheck.that(spec.groups.zero_points, "zero_points is for ",
                schemes_where([](const auto& row) { return row.weight.groups.zero_points; }), " only, got ",
                scheme_name(scheme));
    kCheck.that(group_size.has_value(), "zero_points needs a group_size");
  }
  if (importance) {
    kCheck.floating("importance", *importance);
    kCheck.shape("importance", *importance, {w.shape[-1]});
    kCheck.device("importance", *importance, w.device);
  }
  const DeviceCall call(context, w.device);
  WeightParts parts;
  if (!spec.groups.exist()) {
    parts = quantize_by_block(call, w, spec);
  } else if (spec.type == CodeType::kFp8) {
    parts = quantize_to_mxfp8(call, w);
  } else if (describe(scheme).activation.type == CodeType::kInt8) {
    parts = quantize_to_int4(call, w, group_size, importance);
  } else {
    parts = quantize_by_group(call, w, spec, group_size, zero_points, importance);
  }
  parts.scheme = scheme;
  kCheck.that(all_finite(call, parts.scale), kNotFinite);
  return pack_weight(context, parts);
}

}  // namespace narrows
