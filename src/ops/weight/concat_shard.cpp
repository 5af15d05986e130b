// Joining and cutting weights. No code and no scale changes its value.
#include <numeric>

#include "core/views.h"
#include "formats/weight_layout.h"
#include "narrows/detail/weight_rows.h"
#include "ops/weight/common.h"
#include "ops/weight/pack.h"

namespace narrows {
namespace {

/// Some rows of an unpacked weight.
struct Rows {
  const WeightParts* parts;
  ScaleLayout scales;
  int64_t first;
  int64_t count;
};

Tensor concat_along(const DeviceCall& call, const std::vector<Tensor>& tensors, int axis) {
  Shape shape = tensors.front().shape;
  shape[axis] = 0;
  for (const Tensor& tensor : tensors) shape[axis] += tensor.shape[axis];
  Tensor result = call.scratch(tensors.front().dtype, shape);
  int64_t first = 0;
  for (const Tensor& tensor : tensors) {
    call.copy(tensor, narrow(result, axis, first, tensor.shape[axis]));
    first += tensor.shape[axis];
  }
  return result;
}

/// Whether the slices' blocks of scales are also the blocks of the joined weight.
bool blocks_line_up(const std::vector<Rows>& slices) {
  const int64_t side = slices.front().scales.block_rows;
  return side > 1 && std::all_of(slices.begin(), slices.end(), [&](const Rows& slice) {
           return slice.scales.block_rows == side && slice.first % side == 0 &&
                  (slice.count % side == 0 || &slice == &slices.back());
         });
}

/// The slice's scales, repeated so that each of its rows has its own.
Tensor scales_by_row(const DeviceCall& call, const Rows& slice) {
  const Tensor& scale = slice.parts->scale;
  if (slice.scales.is_per_tensor()) return repeat(scale, -1, slice.count);
  const int axis = slice.scales.row_axis();
  Shape shape = scale.shape;
  shape[axis] *= slice.scales.block_rows;
  const Tensor repeated = reshape(call.contiguous(repeat(scale, axis, slice.scales.block_rows)), shape);
  return narrow(repeated, axis, slice.first, slice.count);
}

Tensor join_scales(const DeviceCall& call, Scheme scheme, const std::vector<Rows>& slices) {
  const ScaleLayout layout = ScaleLayout::of(describe(scheme).weight);
  if (layout.is_per_tensor()) return slices.front().parts->scale;
  const bool keeps_blocks = blocks_line_up(slices);
  const int64_t side = layout.block_rows;
  std::vector<Tensor> scales;
  scales.reserve(slices.size());
  for (const Rows& slice : slices) {
    scales.push_back(
        keeps_blocks ? narrow(slice.parts->scale, layout.row_axis(), slice.first / side, ceil_div(slice.count, side))
                     : scales_by_row(call, slice));
  }
  return concat_along(call, scales, layout.row_axis());
}

QuantizedWeight join_rows(const DeviceCall& call, Scheme scheme, const std::vector<Rows>& slices) {
  std::vector<Tensor> values;
  std::vector<Tensor> group_scales;
  std::vector<Tensor> zero_points;
  for (const auto& [parts, scales, first, count] : slices) {
    values.push_back(narrow(parts->values, -2, first, count));
    if (parts->group_scale) group_scales.push_back(narrow(*parts->group_scale, -2, first, count));
    if (parts->zero_point) zero_points.push_back(narrow(*parts->zero_point, -2, first, count));
  }
  WeightParts joined = *slices.front().parts;
  joined.scheme = scheme;
  joined.values = concat_along(call, values, -2);
  joined.scale = join_scales(call, scheme, slices);
  if (!group_scales.empty()) joined.group_scale = concat_along(call, group_scales, -2);
  if (!zero_points.empty()) joined.zero_point = concat_along(call, zero_points, -2);
  return pack_weight(call.context(), joined);
}

/// Keeps the stored columns of `range`, and those around it that fill its first and last group or block.
WeightParts cut_columns(const DeviceCall& call, WeightParts parts, const WeightLayout& layout, ColumnRange range) {
  if (parts.group_index) {
    parts.values = narrow(parts.values, -1, range.first, range.last - range.first);
    parts.group_index = narrow(*parts.group_index, 0, range.first, range.last - range.first);
    return parts;
  }
  int64_t edge = 1;
  if (parts.group_scale) {
    // Smaller groups with repeated scales need no padding, which would cost every call a copy of its input.
    const int64_t common = std::gcd(layout.group_size, std::gcd(range.first, range.last));
    edge = describe(parts.scheme).weight.groups.allow(common) ? common : layout.group_size;
    const auto cut = [&](const Tensor& by_group) {
      const Tensor repeated = call.contiguous(repeat(by_group, -1, layout.group_size / edge));
      const Tensor all = reshape(repeated, replace_last(parts.values.shape, 1, {layout.stored_columns / edge}));
      return narrow(all, -1, range.first / edge, ceil_div(range.last, edge) - range.first / edge);
    };
    parts.group_scale = cut(*parts.group_scale);
    if (parts.zero_point) parts.zero_point = cut(*parts.zero_point);
  } else if (layout.scales.has_column_axis()) {
    edge = layout.scales.block_columns;
    parts.scale = narrow(parts.scale, -1, range.first / edge, ceil_div(range.last, edge) - range.first / edge);
  }
  const int64_t first = range.first / edge * edge;
  const int64_t last = parts.group_scale ? round_up(range.last, edge) : range.last;
  parts.values = narrow(parts.values, -1, first, last - first);
  parts.columns.reset();
  if (range != ColumnRange{first, last}) parts.columns = {range.first - first, range.last - first};
  return parts;
}

bool same_floats(const DeviceCall& call, const std::optional<Tensor>& a, const std::optional<Tensor>& b) {
  return !a || !b || read_floats(call, *a) == read_floats(call, *b);
}

void check_joinable(const Check& check, const QuantizedWeight& first, const QuantizedWeight& part) {
  const WeightLayout a = WeightLayout::of(first);
  const WeightLayout b = WeightLayout::of(part);
  check.device("every part", part.storage(), first.device());
  check.that(with_row_scales(a.scheme) == with_row_scales(b.scheme), "parts must share a scheme, got ",
             scheme_name(a.scheme), " and ", scheme_name(b.scheme));
  check.that(a.experts == b.experts && first.shape()[-1] == part.shape()[-1], "parts may differ in N only, got ",
             first.shape(), " and ", part.shape());
  check.that(a.group_size == b.group_size, "parts must share a group size (0 is per channel), got ", a.group_size,
             " and ", b.group_size);
  check.that(a.has_zero_points == b.has_zero_points, "either all parts or none must have a zero_point");
  check.that(a.is_reordered == b.is_reordered, "parts must share their group_index");
  check.that(a.columns == b.columns && a.stored_columns == b.stored_columns,
             "parts must be cut at the same place within their groups or blocks");
}

/// The same values under with_row_scales of the weight's scheme.
QuantizedWeight repeat_scales_by_row(const DeviceCall& call, const QuantizedWeight& weight) {
  const Scheme scheme = with_row_scales(weight.scheme());
  if (scheme == weight.scheme()) return weight;
  const WeightParts parts = unpack_weight(call.context(), weight);
  return join_rows(call, scheme, {{&parts, WeightLayout::of(weight).scales, 0, weight.shape()[-2]}});
}

constexpr Check kCat("cat");

}  // namespace

QuantizedWeight detail::concat_any_rows(const Context& context, std::span<const QuantizedWeight> parts) {
  kCat.that(!parts.empty(), "parts must hold at least one weight");
  for (const QuantizedWeight& part : parts) check_joinable(kCat, parts.front(), part);
  const DeviceCall call(context, parts.front().device());
  Scheme scheme = parts.front().scheme();
  std::vector<WeightParts> unpacked;
  unpacked.reserve(parts.size());
  std::vector<Rows> slices;
  for (const QuantizedWeight& weight : parts) {
    const WeightParts& part = unpacked.emplace_back(unpack_weight(context, weight));
    const WeightParts& first = unpacked.front();
    kCat.that(same_floats(call, first.input_scale, part.input_scale) &&
                  same_floats(call, first.input_zero_point, part.input_zero_point),
              scheme_name(scheme), " parts must share their input_scale and input_zero_point");
    kCat.that(same_floats(call, first.group_index, part.group_index), "parts must share their group_index");
    const Scheme by_row = with_row_scales(scheme);
    if (scheme != by_row && (part.scheme != scheme || !same_floats(call, first.scale, part.scale))) scheme = by_row;
    slices.push_back({&part, WeightLayout::of(weight).scales, 0, weight.shape()[-2]});
  }
  return join_rows(call, scheme, slices);
}

QuantizedWeight concat_weights(const Context& context, std::span<const QuantizedWeight> parts) {
  for (const QuantizedWeight& part : parts) {
    check_joinable(kCat, parts.front(), part);
    const WeightLayout layout = WeightLayout::of(part);
    const int64_t side = layout.scales.block_rows;
    kCat.that(side <= 1 || layout.rows % side == 0 || &part == &parts.back(), scheme_name(layout.scheme),
              " parts, but for the last, must have a multiple of ", side, " rows, got ", layout.rows);
  }
  return detail::concat_any_rows(context, parts);
}

QuantizedWeight detail::slice_rows(const Context& context, const QuantizedWeight& weight, int64_t first, int64_t count,
                                   Scheme scheme) {
  constexpr Check kCheck("slice_rows");
  const WeightLayout layout = WeightLayout::of(weight);
  kCheck.that(first >= 0 && count >= 1 && count <= layout.rows - first, "the rows must lie within 0 to ", layout.rows,
              ", got ", count, " from ", first);
  kCheck.that(scheme == layout.scheme || with_row_scales(scheme) == layout.scheme, "a ", scheme_name(layout.scheme),
              " weight has no part in ", scheme_name(scheme));
  const DeviceCall call(context, weight.device());
  WeightParts parts = unpack_weight(context, weight);
  if (scheme != layout.scheme) {  // All these rows have the part's one scale.
    parts.scale = reshape(call.contiguous(narrow(parts.scale, -1, first, 1)), layout.with_experts({}));
  }
  return join_rows(call, scheme, {{&parts, layout.scales, first, count}});
}

QuantizedWeight stack_weights(const Context& context, std::span<const QuantizedWeight> experts) {
  constexpr Check kCheck("stack_weights");
  kCheck.that(!experts.empty(), "experts must hold at least one weight");
  const QuantizedWeight& front = experts.front();
  kCheck.that(front.shape().rank() == 2, "experts must be [N, K], got ", front.shape());
  for (const QuantizedWeight& expert : experts) kCheck.device("every expert", expert.storage(), front.device());
  const DeviceCall call(context, front.device());
  // Joining a gate and an up projection keeps a per-tensor scale only in the experts where the two are equal.
  const bool mixed = std::any_of(experts.begin(), experts.end(),
                                 [&](const QuantizedWeight& expert) { return expert.scheme() != front.scheme(); });
  const auto is_general = [](const QuantizedWeight& expert) { return WeightLayout::of(expert).is_general; };
  const bool any_general = std::any_of(experts.begin(), experts.end(), is_general);
  const auto in_common_form = [&](const QuantizedWeight& expert) {
    if (mixed) return repeat_scales_by_row(call, expert);
    return any_general && !is_general(expert) ? pack_parts(context, unpack_weight(context, expert), true) : expert;
  };
  const WeightLayout one = WeightLayout::of(in_common_form(front));
  kCheck.that(!one.is_reordered, "experts cannot have a group_index, which is GPTQ's activation order");
  WeightLayout layout = one;
  layout.experts = std::ssize(experts);
  const int64_t bytes = one.storage_bytes(call.device().type);
  const Tensor storage = call.allocate(DType::kUInt8, {layout.experts * bytes});
  for (int64_t index = 0; index < layout.experts; ++index) {
    const QuantizedWeight expert = in_common_form(experts[index]);
    kCheck.that(WeightLayout::of(expert) == one, "expert ", index,
                " differs from expert 0 in its shape, scheme, group size or zero points");
    call.copy(expert.storage(), narrow(storage, 0, index * bytes, bytes));
  }
  call.synchronize();
  return layout.weight(storage);
}

QuantizedWeight shard_weight(const Context& context, const QuantizedWeight& weight, const ShardOptions& options) {
  constexpr Check kCheck("shard");
  const WeightLayout layout = WeightLayout::of(weight);
  const int64_t ranks = options.world_size;
  kCheck.that(ranks >= 1, "world_size must be at least 1, got ", ranks);
  kCheck.that(options.rank >= 0 && options.rank < ranks, "rank must be 0 to ", ranks - 1, ", got ", options.rank);
  const bool cuts_k = options.mode == ShardMode::kRow;
  kCheck.that(!cuts_k || options.splits.empty(), "splits is for column shards only");
  const int64_t size = weight.shape()[cuts_k ? -1 : -2];
  const std::vector<int64_t> splits = options.splits.empty() ? std::vector{size} : options.splits;
  for (const int64_t split : splits) {
    kCheck.that(split > 0 && split <= size, "splits must be 1 to ", size, ", got ", split);
    kCheck.that(split % ranks == 0, "world_size must divide the ", split, cuts_k ? " columns" : " rows", ", got ",
                ranks);
  }
  const int64_t total = std::accumulate(splits.begin(), splits.end(), int64_t{0});
  kCheck.that(total == size, "splits must add up to N = ", size, ", got ", total);

  const DeviceCall call(context, weight.device());
  const WeightParts parts = unpack_weight(context, weight);
  if (cuts_k) {
    const int64_t first = layout.columns.first + options.rank * (size / ranks);
    return pack_weight(context, cut_columns(call, parts, layout, {first, first + size / ranks}));
  }
  std::vector<Rows> slices;
  int64_t start = 0;
  for (const int64_t split : splits) {
    slices.push_back({&parts, layout.scales, start + options.rank * (split / ranks), split / ranks});
    start += split;
  }
  return join_rows(call, layout.scheme, slices);
}

}  // namespace narrows
