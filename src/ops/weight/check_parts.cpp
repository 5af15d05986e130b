// Validates WeightParts, and derives their layout.
#include <bit>

#include "ops/weight/common.h"
#include "ops/weight/inspect_kernel.h"
#include "ops/weight/pack.h"

namespace narrows {
namespace {

constexpr Check kCheck = kPackWeight;

void describe_codes(const WeightParts& parts, WeightLayout& layout) {
  const Tensor& values = parts.values;
  const CodeType type = describe(parts.scheme).weight.type;
  if (codes_per_byte(type) == 2) {
    kCheck.dtype("values", values, {DType::kInt8, DType::kUInt8});
  } else {
    kCheck.dtype("values", values, {values_dtype(type)});
  }
  check_weight_shape(kCheck, "values", values.shape);
  layout.experts = values.rank() == 3 ? values.shape[0] : 0;
  layout.rows = values.shape[-2];
  layout.stored_columns = values.shape[-1] * (values.dtype == DType::kUInt8 ? codes_per_byte(type) : 1);
  kCheck.that(!is_integer(type) || layout.stored_columns <= kMaxInt8K, "values may have at most ", kMaxInt8K,
              " columns, so that int32 holds their sums, got ", layout.stored_columns);

  const auto [first, last] = layout.columns = parts.columns.value_or(ColumnRange{0, layout.stored_columns});
  if (parts.columns && !parts.group_scale && !layout.scales.has_column_axis()) {
    kCheck.fail("columns is only for ",
                schemes_where([](const auto& row) { return ScaleLayout::of(row.weight).has_column_axis(); }),
                ", and for a weight with a group_scale");
  }
  kCheck.that(0 <= first && first < last && last <= layout.stored_columns, "columns must be a range within 0 to ",
              layout.stored_columns, ", got ", first, " to ", last);
}

void describe_scales(const WeightParts& parts, WeightLayout& layout) {
  const Tensor& scale = parts.scale;
  kCheck.floating("scale", scale);
  kCheck.device("scale", scale, parts.values.device);
  if (layout.scales.block_rows > 1 && layout.rows > 1 && scale.rank() >= 2 && scale.shape[-2] == layout.rows) {
    layout.scales = layout.scales.by_row();
  }
  const bool may_be_one = parts.group_scale || (layout.scales.is_per_tensor() && layout.matrices() == 1);
  if (!may_be_one || scale.numel() != 1) kCheck.shape("scale", scale, layout.with_experts(layout.scale_shape()));
}

void describe_groups(const WeightParts& parts, WeightLayout& layout) {
  const GroupSpec& spec = describe(parts.scheme).weight.groups;
  kCheck.that(parts.group_scale || !spec.exist() || spec.optional, scheme_name(parts.scheme), " needs a group_scale");
  if (!parts.group_scale) return;
  const Tensor& group_scale = *parts.group_scale;
  if (!spec.exist()) {
    kCheck.fail("group_scale is for ", schemes_where([](const auto& row) { return row.weight.groups.exist(); }),
                " only, got ", scheme_name(parts.scheme));
  }
  if (group_scale.dtype != DType::kFloat8E4M3 && group_scale.dtype != DType::kFloat8E8M0) {
    kCheck.floating("group_scale", group_scale);
  }
  kCheck.device("group_scale", group_scale, parts.values.device);
  const int64_t columns = layout.stored_columns;
  kCheck.that(columns <= kMaxGroupedK, "values with groups may have at most ", kMaxGroupedK, " columns, got ", columns);
  const int64_t groups = group_scale.rank() == 0 ? 0 : group_scale.shape[-1];
  kCheck.that(groups > 0 && (parts.group_index || (columns % groups == 0 && spec.allow(columns / groups))),
              "group_scale must cut K = ", columns, " into groups of ", list_group_sizes(spec), ", got shape ",
              group_scale.shape);
  if (group_scale.shape != layout.with_experts({ceil_div(layout.rows, spec.block_rows), groups})) {
    kCheck.shape("group_scale", group_scale, layout.with_experts({layout.rows, groups}));
  }
  layout.group_size = columns / groups;
}

void describe_zero_points_and_order(const WeightParts& parts, WeightLayout& layout) {
  const auto check_allowed = [&](std::string_view name, const Tensor& tensor) {
    kCheck.that(describe(parts.scheme).weight.groups.zero_points, name, " is for ",
                schemes_where([](const auto& row) { return row.weight.groups.zero_points; }), " only, got ",
                scheme_name(parts.scheme));
    kCheck.that(parts.group_scale.has_value(), name, " needs a group_scale");
    kCheck.device(name, tensor, parts.values.device);
  };
  if (parts.zero_point) {
    check_allowed("zero_point", *parts.zero_point);
    kCheck.shape("zero_point", *parts.zero_point, parts.group_scale->shape);
    layout.has_zero_points = true;
  }
  if (!parts.group_index) return;
  check_allowed("group_index", *parts.group_index);
  kCheck.dtype("group_index", *parts.group_index, {DType::kInt32, DType::kInt64});
  kCheck.shape("group_index", *parts.group_index, {layout.stored_columns});
  kCheck.that(layout.experts == 0, "experts cannot have a group_index, which is GPTQ's activation order");
  kCheck.that(!parts.columns, "columns and group_index exclude each other");
}

void check_static_inputs(const WeightParts& parts, const WeightLayout& layout) {
  const bool is_static = describe(parts.scheme).activation.is_static;
  kCheck.that(!is_static || parts.input_scale, scheme_name(parts.scheme), " needs an input_scale");
  const auto check_input = [&](std::string_view name, const Tensor& tensor) {
    kCheck.that(is_static, name, " is for ", schemes_where([](const auto& row) { return row.activation.is_static; }),
                " only, got ", scheme_name(parts.scheme));
    kCheck.that(tensor.numel() == 1 || tensor.shape == layout.with_experts({}), name, " must have one element, got ",
                tensor.shape);
    kCheck.device(name, tensor, parts.values.device);
  };
  if (parts.input_scale) {
    check_input("input_scale", *parts.input_scale);
    kCheck.floating("input_scale", *parts.input_scale);
  }
  if (parts.input_zero_point) {
    check_input("input_zero_point", *parts.input_zero_point);
    const DType dtype = parts.input_zero_point->dtype;
    kCheck.that(dtype != DType::kFloat8E4M3 && dtype != DType::kFloat8E8M0, "input_zero_point cannot be ", dtype);
  }
}

}  // namespace

WeightLayout describe_parts(const WeightParts& parts) {
  WeightLayout layout;
  layout.scheme = parts.scheme;
  layout.scales = ScaleLayout::of(describe(parts.scheme).weight);
  describe_codes(parts, layout);
  describe_scales(parts, layout);
  describe_groups(parts, layout);
  describe_zero_points_and_order(parts, layout);
  check_static_inputs(parts, layout);
  return layout;
}

void check_scale_values(const DeviceCall& call, const WeightParts& parts) {
  for (const float scale : read_floats(call, parts.scale)) {
    kCheck.that(is_finite(scale), "scale must be finite, got a NaN or an infinity");
    kCheck.that(holds_scale(describe(parts.scheme).weight.scale_type, scale),
                "scale must be exact in the scale type of ", scheme_name(parts.scheme), ", got ", scale);
  }
  if (parts.input_scale) {
    for (const float scale : read_floats(call, *parts.input_scale)) {
      kCheck.that(is_finite(scale) && scale > 0, "input_scale must be finite and positive, got ", scale);
    }
  }
  if (parts.input_zero_point) {
    for (const float point : read_floats(call, *parts.input_zero_point)) {
      kCheck.that(fits_int8(point), "input_zero_point must be an integer from -128 to 127, got ", point);
    }
  }
}

std::vector<int32_t> order_columns(const DeviceCall& call, const WeightParts& parts, WeightLayout& layout) {
  if (!parts.group_index) return {};
  const GroupSpec& spec = describe(parts.scheme).weight.groups;
  const std::vector<float> index = read_floats(call, *parts.group_index);
  const int64_t columns = layout.stored_columns;
  const int64_t groups = parts.group_scale->shape[-1];
  kCheck.that(groups <= kMaxGroupedK / spec.max_size, "with a group_index, group_scale may have at most ",
              kMaxGroupedK / spec.max_size, " groups, got ", groups);
  std::vector<int64_t> sizes(groups);
  for (const float group : index) {
    kCheck.that(group >= 0 && group < static_cast<float>(groups), "group_index must lie in 0 to ", groups - 1, ", got ",
                group);
    ++sizes[static_cast<int64_t>(group)];
  }
  const int64_t largest = *std::max_element(sizes.begin(), sizes.end());
  kCheck.that(largest <= spec.max_size, "group_index may give a group at most ", spec.max_size, " columns, got ",
              largest);
  layout.group_size = std::max(spec.min_size, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(largest))));
  layout.stored_columns = groups * layout.group_size;
  layout.is_reordered = layout.stored_columns != columns || !std::is_sorted(index.begin(), index.end());
  if (!layout.is_reordered) return {};

  std::vector<int32_t> order(layout.stored_columns + columns, -1);
  std::fill(sizes.begin(), sizes.end(), 0);
  for (int64_t k = 0; k < columns; ++k) {
    const auto group = static_cast<int64_t>(index[k]);
    const int64_t stored = group * layout.group_size + sizes[group]++;
    order[stored] = static_cast<int32_t>(k);
    order[layout.stored_columns + k] = static_cast<int32_t>(stored);
  }
  return order;
}

}  // namespace narrows
