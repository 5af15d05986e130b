#include "convert.h"

namespace narrows::bindings {
namespace {

void hc_pre(ffi::TensorView residual, ffi::TensorView weight, ffi::TensorView scale, ffi::TensorView bias,
            const OptionalTensor& pre_mix, int64_t sinkhorn_iters, double norm_eps, double eps, ffi::TensorView hidden,
            ffi::TensorView pre, ffi::TensorView post, ffi::TensorView comb) {
  const HcPreArguments arguments{.residual = view("residual", residual),
                                 .weight = view("weight", weight),
                                 .scale = view("scale", scale),
                                 .bias = view("bias", bias),
                                 .pre_mix = view("pre_mix", pre_mix),
                                 .sinkhorn_iters = sinkhorn_iters,
                                 .norm_eps = norm_eps,
                                 .eps = eps};
  narrows::hc_pre(torch_context(arguments.residual.device), arguments,
                  {view("hidden", hidden), view("pre", pre), view("post", post), view("comb", comb)});
}

void hc_post(ffi::TensorView hidden, ffi::TensorView residual, ffi::TensorView post, ffi::TensorView comb,
             ffi::TensorView out) {
  const HcPostArguments arguments{view("hidden", hidden), view("residual", residual), view("post", post),
                                  view("comb", comb)};
  narrows::hc_post(torch_context(arguments.residual.device), arguments, view("out", out));
}

}  // namespace

NARROWS_EXPORT(hc_pre, hc_pre);
NARROWS_EXPORT(hc_post, hc_post);

}  // namespace narrows::bindings
