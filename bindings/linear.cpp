#include "convert.h"

namespace narrows::bindings {
namespace {

void call_scaled_mm(ffi::TensorView a, ffi::TensorView b, ffi::TensorView a_scale, ffi::TensorView b_scale,
                    const OptionalTensor& bias, ffi::TensorView out) {
  const ScaledMmArguments arguments{
      view("a", a),       view("b", b),          view("a_scale", a_scale), view("b_scale", b_scale),
      view("bias", bias), view("out_dtype", out)};
  narrows::scaled_mm(torch_context(arguments.a.device), arguments);
}

void call_linear(ffi::TensorView x, const OptionalTensor& x_scale, ffi::TensorView storage,
                 const ffi::Shape& descriptor, const OptionalTensor& bias, bool batch_invariant, ffi::TensorView out) {
  const LinearArguments arguments{view("x", x),     view(storage, descriptor), view("bias", bias),
                                  view("out", out), view("x.scale", x_scale),  batch_invariant};
  narrows::linear(torch_context(arguments.x.device), arguments);
}

bool accepts_quantized(ffi::TensorView storage, const ffi::Shape& descriptor) {
  return accepts_quantized_input(view(storage, descriptor));
}

}  // namespace

NARROWS_EXPORT(scaled_mm, call_scaled_mm);
NARROWS_EXPORT(linear, call_linear);
NARROWS_EXPORT(accepts_quantized, accepts_quantized);

}  // namespace narrows::bindings
