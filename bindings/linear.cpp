#include "convert.h"
#include "narrows/detail/swiglu.h"

namespace narrows::bindings {
namespace {

/// Each operator is exported twice: to run it, and to name its kernel.
template <bool kRun>
auto call_scaled_mm(ffi::TensorView a, ffi::TensorView b, ffi::TensorView a_scale, ffi::TensorView b_scale,
                    const OptionalTensor& bias, ffi::TensorView out) {
  const ScaledMmArguments arguments{
      view("a", a),       view("b", b),          view("a_scale", a_scale), view("b_scale", b_scale),
      view("bias", bias), view("out_dtype", out)};
  const Context context = torch_context(arguments.a.device);
  if constexpr (kRun) {
    narrows::scaled_mm(context, arguments);
  } else {
    return ffi::String(which_kernel(context, arguments));
  }
}

template <bool kRun>
auto call_linear(ffi::TensorView x, ffi::TensorView storage, const ffi::Shape& descriptor, const OptionalTensor& bias,
                 ffi::TensorView out) {
  const LinearArguments arguments{view("x", x), view(storage, descriptor), view("bias", bias), view("out", out)};
  const Context context = torch_context(arguments.x.device);
  if constexpr (kRun) {
    narrows::linear(context, arguments);
  } else {
    return ffi::String(which_kernel(context, arguments));
  }
}

void call_swiglu_linear(ffi::TensorView x, ffi::TensorView storage, const ffi::Shape& descriptor,
                        const OptionalTensor& bias, ffi::TensorView out) {
  const LinearArguments arguments{view("x", x), view(storage, descriptor), view("bias", bias), view("out", out)};
  detail::swiglu_linear(torch_context(arguments.x.device), arguments);
}

}  // namespace

NARROWS_EXPORT(scaled_mm, call_scaled_mm<true>);
NARROWS_EXPORT(scaled_mm_kernel, call_scaled_mm<false>);
NARROWS_EXPORT(linear, call_linear<true>);
NARROWS_EXPORT(linear_kernel, call_linear<false>);
NARROWS_EXPORT(swiglu_linear, call_swiglu_linear);

}  // namespace narrows::bindings
