#include "convert.h"

namespace narrows::bindings {
namespace {

void fused_moe(ffi::TensorView x, ffi::TensorView gate_up, const ffi::Shape& gate_up_descriptor, ffi::TensorView down,
               const ffi::Shape& down_descriptor, ffi::TensorView topk_weights, ffi::TensorView topk_ids,
               double swiglu_limit, ffi::TensorView out) {
  const FusedMoeArguments arguments{.x = view("x", x),
                                    .w_gate_up = view(gate_up, gate_up_descriptor),
                                    .w_down = view(down, down_descriptor),
                                    .topk_weights = view("topk_weights", topk_weights),
                                    .topk_ids = view("topk_ids", topk_ids),
                                    .swiglu_limit = static_cast<float>(swiglu_limit),
                                    .out = view("out", out)};
  narrows::fused_moe(torch_context(arguments.x.device), arguments);
}

}  // namespace

NARROWS_EXPORT(fused_moe, fused_moe);

}  // namespace narrows::bindings
