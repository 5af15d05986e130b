#include <tvm/ffi/container/array.h>

#include <vector>

#include "convert.h"

namespace narrows::bindings {
namespace {

using Fields = ffi::Array<ffi::Any>;

template <class To, class From>
std::optional<To> convert(const ffi::Optional<From>& value) {
  return value.has_value() ? std::optional(static_cast<To>(value.value())) : std::nullopt;
}

std::optional<Tensor> view_field(std::string_view name, const ffi::Any& field) {
  if (field == nullptr) return std::nullopt;
  const auto tensor = field.cast<ffi::Tensor>();
  return view(name, ffi::TensorView(tensor));
}

/// (storage, descriptor, bias).
Projection view_projection(const ffi::Any& field) {
  const auto fields = field.cast<Fields>();
  const auto storage = fields[0].cast<ffi::Tensor>();
  return {view(storage, fields[1].cast<ffi::Shape>()), view_field("bias", fields[2])};
}

/// (weight, top_k, normalize), or None.
std::optional<Router> view_router(const ffi::Any& field) {
  if (field == nullptr) return std::nullopt;
  const auto fields = field.cast<Fields>();
  return Router{view_field("router", fields[0]).value_or(Tensor()), fields[1].cast<int64_t>(), fields[2].cast<bool>()};
}

/// In the order of DecoderBlock's members.
DecoderBlock view_block(const Fields& fields) {
  return {view_field("attention_norm", fields[0]).value_or(Tensor()),
          view_field("mlp_norm", fields[1]).value_or(Tensor()),
          view_projection(fields[2]),
          view_projection(fields[3]),
          view_projection(fields[4]),
          view_projection(fields[5]),
          view_router(fields[6]),
          view_field("q_norm", fields[7]),
          view_field("k_norm", fields[8]),
          fields[9] == nullptr ? std::nullopt : std::optional(fields[9].cast<int64_t>())};
}

void gqa_attention(ffi::TensorView qkv, ffi::TensorView key_cache, ffi::TensorView value_cache, int64_t position,
                   ffi::TensorView cos, ffi::TensorView sin, ffi::TensorView out, const OptionalTensor& q_norm,
                   const OptionalTensor& k_norm, double eps, const ffi::Optional<double>& softmax_scale,
                   const ffi::Optional<int64_t>& window) {
  narrows::gqa_attention(
      torch_context({}),
      {view("qkv", qkv), view("key_cache", key_cache), view("value_cache", value_cache), position, view("cos", cos),
       view("sin", sin), view("out", out), view("q_norm", q_norm), view("k_norm", k_norm), static_cast<float>(eps),
       convert<float>(softmax_scale), convert<int64_t>(window)});
}

void decoder_blocks(const ffi::Array<Fields>& block_fields, ffi::TensorView x, ffi::TensorView key_cache,
                    ffi::TensorView value_cache, int64_t position, ffi::TensorView cos, ffi::TensorView sin,
                    ffi::TensorView out, double eps, const ffi::Optional<double>& softmax_scale,
                    const ffi::String& activation) {
  std::vector<DecoderBlock> blocks;
  blocks.reserve(block_fields.size());
  for (const Fields& fields : block_fields) blocks.push_back(view_block(fields));
  narrows::decoder_blocks(torch_context({}),
                          {blocks, view("x", x), view("key_cache", key_cache), view("value_cache", value_cache),
                           position, view("cos", cos), view("sin", sin), view("out", out), static_cast<float>(eps),
                           convert<float>(softmax_scale), parse_activation({activation.data(), activation.size()})});
}

}  // namespace

NARROWS_EXPORT(gqa_attention, gqa_attention);
NARROWS_EXPORT(decoder_blocks, decoder_blocks);

}  // namespace narrows::bindings
