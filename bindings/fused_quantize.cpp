#include "convert.h"

namespace narrows::bindings {
namespace {

QuantizedOutput view_output(const ffi::String& scheme, const OptionalTensor& prefetch, const ffi::Shape& descriptor,
                            const ffi::TensorView& values, const ffi::TensorView& scale) {
  return {parse_scheme({scheme.data(), scheme.size()}), view("values", values), view("scale", scale),
          prefetch.has_value() ? std::optional(view(prefetch.value(), descriptor)) : std::nullopt};
}

void rms_norm_quantize(ffi::TensorView x, ffi::TensorView weight, const OptionalTensor& residual, double eps,
                       double weight_offset, const ffi::String& scheme, const OptionalTensor& prefetch,
                       const ffi::Shape& descriptor, ffi::TensorView values, ffi::TensorView scale,
                       const OptionalTensor& residual_out, const OptionalTensor& normalized) {
  const RmsNormQuantizeArguments arguments{.x = view("x", x),
                                           .weight = view("weight", weight),
                                           .out = view_output(scheme, prefetch, descriptor, values, scale),
                                           .residual = view("residual", residual),
                                           .residual_out = view("residual", residual_out),
                                           .normalized = view("normalized", normalized),
                                           .eps = static_cast<float>(eps),
                                           .weight_offset = static_cast<float>(weight_offset)};
  narrows::rms_norm_quantize(torch_context(arguments.x.device), arguments);
}

void gated_quantize(ffi::TensorView gate_up, const ffi::String& activation, double limit, const ffi::String& scheme,
                    const OptionalTensor& prefetch, const ffi::Shape& descriptor, ffi::TensorView values,
                    ffi::TensorView scale) {
  const GatedQuantizeArguments arguments{
      view("gate_up", gate_up), view_output(scheme, prefetch, descriptor, values, scale),
      parse_activation({activation.data(), activation.size()}), static_cast<float>(limit)};
  narrows::gated_quantize(torch_context(arguments.gate_up.device), arguments);
}

}  // namespace

NARROWS_EXPORT(rms_norm_quantize, rms_norm_quantize);
NARROWS_EXPORT(gated_quantize, gated_quantize);

}  // namespace narrows::bindings
