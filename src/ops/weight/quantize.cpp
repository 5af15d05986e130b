#include "core/views.h"
#include "formats/schemes.h"
#include "narrows/detail/weighted_search.h"
#include "ops/weight/common.h"
#include "ops/weight/int4_search_cpu.h"

namespace narrows {
namespace {

constexpr Check kCheck("quantize_weight");

void search_groups(const DeviceCall& call, const SearchInt4Group& search, int64_t groups) {
  if (call.on_gpu() || call.is_dry_run()) return call.for_each_index(groups, search.group_size, search);
  constexpr int64_t kElementsWorthAThread = 4096;
  cpu::with_current_isa([&](auto isa) {
    for_each_range(call.context(), groups, ceil_div(kElementsWorthAThread, search.group_size),
                   [&](int64_t first, int64_t last) { search_int4_groups<decltype(isa)::value>(search, first, last); });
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
  search_groups(call, search, w.numel() / search.group_size);
  // Calibration chooses other codes, for which this would not hold.
  if (!importance) call.for_each_index(count_rows(w.shape), columns, UnbiasInt4Row{search});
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

}  // namespace

QuantizedWeight quantize_weight(const Context& context, const Tensor& w, Scheme scheme,
                                std::optional<int64_t> group_size) {
  return detail::quantize_weighted(context, w, scheme, group_size, std::nullopt);
}

QuantizedWeight detail::quantize_weighted(const Context& context, const Tensor& w, Scheme scheme,
                                          std::optional<int64_t> group_size, const std::optional<Tensor>& importance) {
  const WeightSpec& spec = describe(scheme).weight;
  kCheck.that(!describe(scheme).activation.is_static, "scheme ", scheme_name(scheme),
              " needs calibration data; give that to quantize_model or `narrows quantize`, give its scales to "
              "pack_weight, or use w8a8_dynamic");
  kCheck.floating("w", w);
  check_weight_shape(kCheck, "w", w.shape);
  if (spec.groups.exist() && group_size) {
    kCheck.that(spec.groups.allow(*group_size), "group_size must be ", list_group_sizes(spec.groups), ", got ",
                *group_size);
    kCheck.that(w.shape[-1] % *group_size == 0, "group_size must divide K = ", w.shape[-1], ", got ", *group_size);
  }
  if (importance) {
    kCheck.floating("importance", *importance);
    kCheck.shape("importance", *importance, {w.shape[-1]});
    kCheck.device("importance", *importance, w.device);
  }
  const DeviceCall call(context, w.device);
  WeightParts parts = spec.type == CodeType::kInt4 ? quantize_to_int4(call, w, group_size, importance)
                                                   : quantize_by_block(call, w, spec);
  parts.scheme = scheme;
  kCheck.that(all_finite(call, parts.scale), "w must be finite, got a NaN or an infinity");
  return pack_weight(context, parts);
}

}  // namespace narrows
