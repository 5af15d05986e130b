#include "convert.h"
#include "narrows/detail/swiglu.h"

namespace narrows::bindings {
namespace {

void call_scaled_mm(ffi::TensorView a, ffi::TensorView b, ffi::TensorView a_scale, ffi::TensorView b_scale,
                    const OptionalTensor& bias, ffi::TensorView out) {
  const ScaledMmArguments arguments{
      view("a", a),       view("b", b),          view("a_scale", a_scale), view("b_scale", b_scale),
      view("bias", bias), view("out_dtype", out)};
  narrows::scaled_mm(torch_context(arguments.a.device), arguments);
}

void call_linear(ffi::TensorView x, ffi::TensorView storage, const ffi::Shape& descriptor, const OptionalTensor& bias,
                 ffi::TensorView out) {
  const LinearArguments arguments{view("x", x), view(storage, descriptor), view("bias", bias), view("out", out)};
  narrows::linear(torch_context(arguments.x.device), arguments);
}

void call_swiglu_linear(ffi::TensorView x, ffi::TensorView storage, const ffi::Shape& descriptor,
                        const OptionalTensor& bias, ffi::TensorView out) {
  const LinearArguments arguments{view("x", x), view(storage, descriptor), view("bias", bias), view("out", out)};
  detail::swiglu_linear(torch_context(arguments.x.device), arguments);
}

}  // namespace

NARROWS_EXPORT(scaled_mm, call_scaled_mm);
NARROWS_EXPORT(linear, call_linear);
NARROWS_EXPORT(swiglu_linear, call_swiglu_linear);

}  // namespace narrows::bindings
