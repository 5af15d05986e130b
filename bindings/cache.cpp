#include "convert.h"

namespace narrows::bindings {
namespace {

using OptionalName = ffi::Optional<ffi::String>;

std::optional<std::string> to_name(const OptionalName& name) {
  return name.has_value() ? std::optional<std::string>(name.value()) : std::nullopt;
}

void rope(ffi::TensorView x, ffi::TensorView cos, ffi::TensorView sin, bool interleaved, bool inverse,
          ffi::TensorView out) {
  const Tensor input = view("x", x);
  narrows::rope(torch_context(input.device), input, {view("cos", cos), view("sin", sin), interleaved}, view("out", out),
                inverse);
}

void write_cache(ffi::TensorView x, ffi::TensorView cache, ffi::TensorView slot_mapping,
                 const OptionalTensor& scale_cache, const OptionalName& format, const OptionalTensor& norm_weight,
                 double eps, const OptionalTensor& cos, const OptionalTensor& sin, bool interleaved) {
  if (cos.has_value() != sin.has_value()) {
    throw std::invalid_argument("write_cache: cos and sin must be given together, got only one of them");
  }
  WriteCacheArguments arguments{view("x", x), view("slot_mapping", slot_mapping), view("norm_weight", norm_weight), eps,
                                std::nullopt};
  if (cos.has_value()) arguments.angles = {view("cos", cos.value()), view("sin", sin.value()), interleaved};
  narrows::write_cache(torch_context(arguments.x.device), arguments,
                       {view("cache", cache), view("scale_cache", scale_cache), to_name(format)});
}

void read_cache(ffi::TensorView cache, ffi::TensorView slots, const OptionalTensor& scale_cache,
                const OptionalName& format, ffi::TensorView out) {
  const PagedCache paged{view("cache", cache), view("scale_cache", scale_cache), to_name(format)};
  narrows::read_cache(torch_context(paged.cache.device), paged, view("slots", slots), view("out", out));
}

int64_t cache_row_size(const OptionalName& format, int64_t width) {
  return narrows::cache_row_size(to_name(format), width);
}

}  // namespace

NARROWS_EXPORT(rope, rope);
NARROWS_EXPORT(write_cache, write_cache);
NARROWS_EXPORT(read_cache, read_cache);
NARROWS_EXPORT(cache_row_size, cache_row_size);

}  // namespace narrows::bindings
