#include <cfloat>

#include "core/views.h"
#include "kernels/norm_rope_store/kernels.h"
#include "ops/cache/arguments.h"
#include "ops/cache/reference.h"
#include "runtime/kernel_table.h"

namespace narrows {
namespace {

/// Parameters that only copy `x`, whose last axis is contiguous.
NormRopeStoreParams rows_of(const Tensor& x) {
  NormRopeStoreParams params;
  params.input = {x.data, x.dtype};
  params.tokens = x.shape[0];
  params.columns = x.shape[-1];
  params.token_stride = x.strides[0];
  if (x.rank() == 3) {
    params.heads = x.shape[1];
    params.head_stride = x.strides[1];
  }
  return params;
}

Tensor dense_channels(const DeviceCall& call, const Tensor& x) { return x.strides[-1] == 1 ? x : call.contiguous(x); }

void check_slots(const Check& check, std::string_view name, const Tensor& slots, const Tensor& cache) {
  check.dtype(name, slots, {DType::kInt32, DType::kInt64});
  check.device(name, slots, cache.device);
}

void check_output(const Check& check, const Tensor& out, DType dtype, const Shape& shape, Device device) {
  check.dtype("out", out, {dtype});
  check.shape("out", out, shape);
  check.device("out", out, device);
  check.contiguous("out", out);
}

/// With rows of whole fragments, no fragment straddles a scale group either.
std::string_view read_unsupported_reason(const DeviceCall& /*call*/, const ReadParams& params) {
  if (params.columns % kFragmentColumns != 0) return "a row must be a multiple of 16 columns";
  const bool fits = params.rows * params.columns / kFragmentColumns <= INT32_MAX / 2 && params.columns <= INT32_MAX;
  return fits ? "" : "the output is too large";
}

void run_read_cpu(const DeviceCall& call, const ReadParams& params) {
  cpu::with_current_isa([&](auto isa) { read_cache_cpu<decltype(isa)::value>(call.context(), params); });
}

void run_read_reference(const DeviceCall& call, const ReadParams& params) {
  call.for_each_index(params.rows * params.columns, 1, ReferenceRead{params});
}

constexpr Kernel<ReadParams> kReadKernels[] = {
#if NARROWS_WITH_CUDA
    {"cuda", Arch::kCuda, read_cache_cuda, read_unsupported_reason},
#endif
    {"cpu", Arch::kCpu, run_read_cpu, read_unsupported_reason},
    {"reference", Arch::kAny, run_read_reference},
};

}  // namespace

void rope(const Context& context, const Tensor& x, const RopeAngles& angles, const Tensor& out, bool inverse) {
  constexpr Check kCheck("rope");
  kCheck.floating("x", x);
  kCheck.that(x.rank() == 2 || x.rank() == 3, "x must be [T, D] or [T, H, D], got ", x.shape);
  check_angles(kCheck, angles, x);
  check_output(kCheck, out, x.dtype, x.shape, x.device);

  const DeviceCall call(context, x.device);
  if (x.numel() == 0) return;
  const Tensor input = dense_channels(call, x);
  RopeAngles tables = angles;
  NormRopeStoreParams params = rows_of(input);
  params.rope = rope_of(call, tables);
  params.rope.inverse = inverse;
  params.format = float_rows(out);
  norm_rope_store(kCheck, call, params);
}

void write_cache(const Context& context, const WriteCacheArguments& arguments, const PagedCache& cache) {
  constexpr Check kCheck("write_cache");
  const Tensor& x = arguments.x;
  const RowFormat format = checked_format(kCheck, cache);
  const int64_t columns = cache_row_size(cache.format, cache.cache.shape[2]);
  kCheck.floating("x", x);
  kCheck.that(x.rank() == 2 && x.shape[1] == columns, "x must be [T, ", columns, "] for this cache, got ", x.shape);
  kCheck.device("x", x, cache.cache.device);
  check_slots(kCheck, "slot_mapping", arguments.slot_mapping, cache.cache);
  kCheck.shape("slot_mapping", arguments.slot_mapping, {x.shape[0]});
  kCheck.that(arguments.eps >= 0 && arguments.eps <= FLT_MAX, "eps must be finite and not negative, got ",
              arguments.eps);
  if (arguments.norm_weight) {
    kCheck.floating("norm_weight", *arguments.norm_weight);
    kCheck.shape("norm_weight", *arguments.norm_weight, {columns});
    kCheck.device("norm_weight", *arguments.norm_weight, x.device);
  }
  if (arguments.angles) check_angles(kCheck, *arguments.angles, x);

  const DeviceCall call(context, x.device);
  if (x.numel() == 0) return;
  const Tensor input = dense_channels(call, x);
  const Tensor slots = call.contiguous(arguments.slot_mapping);
  const Tensor weight = arguments.norm_weight ? call.contiguous(*arguments.norm_weight) : Tensor();
  std::optional<RopeAngles> tables = arguments.angles;
  NormRopeStoreParams params = rows_of(input);
  params.norm.weight = {weight.data, arguments.norm_weight ? weight.dtype : x.dtype};
  params.norm.eps = static_cast<float>(arguments.eps);
  if (tables) params.rope = rope_of(call, *tables);
  params.format = format;
  params.slots = slots_of(slots, cache.cache);
  norm_rope_store(kCheck, call, params);
}

void read_cache(const Context& context, const PagedCache& cache, const Tensor& slots, const Tensor& out) {
  constexpr Check kCheck("read_cache");
  const RowFormat format = checked_format(kCheck, cache);
  const int64_t columns = cache_row_size(cache.format, cache.cache.shape[2]);
  check_slots(kCheck, "slots", slots, cache.cache);
  check_output(kCheck, out, format.float_dtype, replace_last(slots.shape, 0, {columns}), slots.device);

  const DeviceCall call(context, slots.device);
  if (slots.numel() == 0) return;
  const Tensor contiguous_slots = call.contiguous(slots);
  run_kernel(kCheck, kReadKernels, call,
             ReadParams{format, slots_of(contiguous_slots, cache.cache), slots.numel(), columns,
                        static_cast<uint8_t*>(out.data)});
}

}  // namespace narrows
