#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>

#include <string>
#include <vector>

#include "convert.h"
#include "narrows/detail/scheme_descriptor.h"
#include "narrows/detail/weight_rows.h"
#include "narrows/detail/weight_size.h"
#include "narrows/detail/weighted_search.h"

namespace narrows::bindings {
namespace {

template <class Range>
ffi::Shape to_shape(const Range& range) {
  return {range.begin(), range.end()};
}

Scheme to_scheme(const ffi::String& name) { return parse_scheme({name.data(), name.size()}); }

ffi::String to_name(Scheme scheme) { return std::string(scheme_name(scheme)); }

/// (storage, descriptor, scheme, shape).
ffi::Array<ffi::Any> release(const QuantizedWeight& weight) {
  return {bindings::release(weight.storage()), to_shape(weight.descriptor()), to_name(weight.scheme()),
          to_shape(weight.shape())};
}

ffi::String canonical_scheme(const ffi::String& name) { return to_name(to_scheme(name)); }

/// The fields of Python's SchemeDescriptor, for each scheme.
ffi::Array<ffi::Any> schemes() {
  ffi::Array<ffi::Any> rows;
  for (const detail::SchemeDescriptor& row : detail::scheme_descriptors()) {
    const auto name = [](CodeType type) { return ffi::String(std::string(code_type_name(type))); };
    std::vector<int64_t> group_sizes;
    for (int64_t size = row.weight.groups.max_size; row.weight.groups.allow(size); size /= 2)
      group_sizes.push_back(size);
    rows.push_back(ffi::Array<ffi::Any>{to_name(row.scheme), name(row.weight.type),
                                        row.activation.type ? ffi::Any(name(*row.activation.type)) : ffi::Any(),
                                        row.weight.block_rows(), row.weight.block_columns(), to_shape(group_sizes),
                                        row.activation.is_static, row.weight.groups.optional,
                                        row.weight.groups.zero_points});
  }
  return rows;
}

ffi::Array<ffi::Any> quantize_weight(ffi::TensorView w, const ffi::String& scheme,
                                     const ffi::Optional<int64_t>& group_size, const OptionalTensor& importance,
                                     bool zero_points) {
  const Tensor input = view("w", w);
  const auto size = group_size.has_value() ? std::optional(group_size.value()) : std::nullopt;
  return release(detail::quantize_weighted(torch_context(input.device), input, to_scheme(scheme), size, zero_points,
                                           view("importance", importance)));
}

ffi::Array<ffi::Any> pack_weight(ffi::TensorView values, ffi::TensorView scale, const ffi::String& scheme,
                                 const OptionalTensor& group_scale, const OptionalTensor& input_scale,
                                 const OptionalTensor& input_zero_point, const ffi::Optional<ffi::Shape>& columns,
                                 const OptionalTensor& zero_point, const OptionalTensor& group_index) {
  WeightParts parts{to_scheme(scheme),
                    view("values", values),
                    view("scale", scale),
                    view("group_scale", group_scale),
                    view("input_scale", input_scale),
                    view("input_zero_point", input_zero_point),
                    std::nullopt,
                    view("zero_point", zero_point),
                    view("group_index", group_index)};
  if (columns.has_value()) parts.columns = {columns.value().at(0), columns.value().at(1)};
  return release(narrows::pack_weight(torch_context(parts.values.device), parts));
}

ffi::Map<ffi::String, ffi::Any> unpack_weight(ffi::TensorView storage, const ffi::Shape& descriptor) {
  const QuantizedWeight weight = view(storage, descriptor);
  const WeightParts parts = narrows::unpack_weight(torch_context(weight.device()), weight);
  ffi::Map<ffi::String, ffi::Any> result;
  const auto add = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (tensor) result.Set(name, bindings::release(*tensor));
  };
  add("values", parts.values);
  add("scale", parts.scale);
  add("group_scale", parts.group_scale);
  add("input_scale", parts.input_scale);
  add("input_zero_point", parts.input_zero_point);
  add("zero_point", parts.zero_point);
  add("group_index", parts.group_index);
  if (parts.columns) result.Set("columns", ffi::Shape({parts.columns->first, parts.columns->last}));
  return result;
}

void dequantize_weight(ffi::TensorView storage, const ffi::Shape& descriptor, ffi::TensorView out) {
  const QuantizedWeight weight = view(storage, descriptor);
  narrows::dequantize_weight(torch_context(weight.device()), weight, view("out", out));
}

void dequantize_rows(ffi::TensorView storage, const ffi::Shape& descriptor, ffi::TensorView rows, ffi::TensorView out) {
  detail::dequantize_rows(torch_context({}), view(storage, descriptor), view("rows", rows), view("out", out));
}

/// The first storage also comes alone, as tvm-ffi finds torch's stream and allocator through a direct argument.
template <QuantizedWeight (*kJoin)(const Context&, std::span<const QuantizedWeight>)>
ffi::Array<ffi::Any> join_weights(ffi::TensorView first, const ffi::Array<ffi::Tensor>& storages,
                                  const ffi::Array<ffi::Shape>& descriptors) {
  std::vector<QuantizedWeight> weights;
  for (int64_t part = 0; part < static_cast<int64_t>(storages.size()); ++part) {
    weights.push_back(view(storages[part], descriptors[part]));
  }
  return release(kJoin(torch_context(view("parts", first).device), weights));
}

ffi::Array<ffi::Any> slice_rows(ffi::TensorView storage, const ffi::Shape& descriptor, int64_t first, int64_t count,
                                const ffi::String& scheme) {
  const QuantizedWeight weight = view(storage, descriptor);
  return release(detail::slice_rows(torch_context(weight.device()), weight, first, count, to_scheme(scheme)));
}

ffi::Array<ffi::Any> shard_weight(ffi::TensorView storage, const ffi::Shape& descriptor, bool by_row, int64_t rank,
                                  int64_t world_size, const ffi::Shape& splits) {
  const QuantizedWeight weight = view(storage, descriptor);
  const ShardOptions options{
      by_row ? ShardMode::kRow : ShardMode::kColumn, rank, world_size, {splits.begin(), splits.end()}};
  return release(narrows::shard_weight(torch_context(weight.device()), weight, options));
}

double bytes_per_element(const ffi::String& scheme, int64_t group_size, bool has_zero_points, bool is_general) {
  return detail::bytes_per_element(to_scheme(scheme), group_size, has_zero_points, is_general);
}

}  // namespace

NARROWS_EXPORT(bytes_per_element, bytes_per_element);
NARROWS_EXPORT(canonical_scheme, canonical_scheme);
NARROWS_EXPORT(schemes, schemes);
NARROWS_EXPORT(quantize_weight, quantize_weight);
NARROWS_EXPORT(pack_weight, pack_weight);
NARROWS_EXPORT(unpack_weight, unpack_weight);
NARROWS_EXPORT(dequantize_weight, dequantize_weight);
NARROWS_EXPORT(concat_weights, join_weights<concat_weights>);
NARROWS_EXPORT(concat_any_rows, join_weights<detail::concat_any_rows>);
NARROWS_EXPORT(stack_weights, join_weights<stack_weights>);
NARROWS_EXPORT(dequantize_rows, dequantize_rows);
NARROWS_EXPORT(slice_rows, slice_rows);
NARROWS_EXPORT(shard_weight, shard_weight);

}  // namespace narrows::bindings
