#include <tvm/ffi/container/array.h>

#include <algorithm>

#include "convert.h"

namespace narrows::bindings {
namespace {

using OptionalShape = ffi::Optional<ffi::Shape>;

/// A matrix, or the storage of a quantized weight if it has a descriptor.
MlaProjection projection(std::string_view name, const ffi::TensorView& tensor, const OptionalShape& descriptor) {
  if (descriptor.has_value()) return view(tensor, descriptor.value());
  return view(name, tensor);
}

/// (storage, descriptor).
ffi::Array<ffi::Any> pack_mla_weights(ffi::TensorView qkv_down, const OptionalShape& down_descriptor,
                                      ffi::TensorView q_up, const OptionalShape& up_descriptor, ffi::TensorView q_norm,
                                      ffi::TensorView kv_norm, ffi::TensorView kv_up, int64_t num_heads,
                                      const OptionalTensor& q_norm_bias, const OptionalTensor& qkv_down_bias,
                                      const OptionalTensor& q_up_bias, const OptionalTensor& kv_cache_scale,
                                      const OptionalTensor& q_scale, double eps, bool rope_interleaved) {
  const MlaWeightParts parts{.qkv_down = projection("qkv_down", qkv_down, down_descriptor),
                             .q_norm = view("q_norm", q_norm),
                             .q_up = projection("q_up", q_up, up_descriptor),
                             .kv_norm = view("kv_norm", kv_norm),
                             .kv_up = view("kv_up", kv_up),
                             .num_heads = num_heads,
                             .q_norm_bias = view("q_norm_bias", q_norm_bias),
                             .qkv_down_bias = view("qkv_down_bias", qkv_down_bias),
                             .q_up_bias = view("q_up_bias", q_up_bias),
                             .kv_cache_scale = view("kv_cache_scale", kv_cache_scale),
                             .q_scale = view("q_scale", q_scale),
                             .eps = eps,
                             .rope_interleaved = rope_interleaved};
  const MlaWeights::Packed packed = MlaWeights(torch_context(parts.kv_up.device), parts).packed();
  return {release(packed.storage), ffi::Shape(packed.descriptor.begin(), packed.descriptor.end())};
}

std::optional<QuantizedWeight> quantized(const OptionalTensor& storage, const ffi::Shape& descriptor) {
  if (!storage.has_value()) return std::nullopt;
  return view(storage.value(), descriptor);
}

void mla_preprocess(ffi::TensorView hidden, ffi::TensorView kv_cache, const OptionalTensor& rope_cache,
                    const OptionalTensor& cos, const OptionalTensor& sin, ffi::TensorView slot_mapping,
                    const ffi::String& cache_layout, ffi::TensorView storage, const ffi::Shape& descriptor,
                    const OptionalTensor& qkv_down, const ffi::Shape& down_descriptor, const OptionalTensor& q_up,
                    const ffi::Shape& up_descriptor, ffi::TensorView q, const OptionalTensor& q_rope,
                    const OptionalTensor& q_down) {
  MlaWeights::Packed packed{
      view("weights", storage), {}, quantized(qkv_down, down_descriptor), quantized(q_up, up_descriptor)};
  std::copy_n(descriptor.begin(), std::min(descriptor.size(), packed.descriptor.size()), packed.descriptor.begin());
  const MlaPreprocessArguments arguments{
      .hidden = view("hidden", hidden),
      .cos = view("cos", cos),
      .sin = view("sin", sin),
      .slot_mapping = view("slot_mapping", slot_mapping),
      .kv_cache = view("kv_cache", kv_cache),
      .rope_cache = view("rope_cache", rope_cache),
      .cache_layout = parse_cache_layout({cache_layout.data(), cache_layout.size()})};
  narrows::mla_preprocess(torch_context(arguments.hidden.device), MlaWeights(std::move(packed)), arguments,
                          {view("q", q), view("q_rope", q_rope), view("q_down", q_down)});
}

}  // namespace

NARROWS_EXPORT(pack_mla_weights, pack_mla_weights);
NARROWS_EXPORT(mla_preprocess, mla_preprocess);

}  // namespace narrows::bindings
