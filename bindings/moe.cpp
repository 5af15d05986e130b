#include "convert.h"
#include "narrows/detail/offloaded_moe.h"

namespace narrows::bindings {
namespace {

void moe_route(ffi::TensorView logits, int64_t top_k, const OptionalTensor& bias, const OptionalTensor& image_bias,
               const OptionalTensor& image_mask, const OptionalTensor& token_ids, const OptionalTensor& hash_table,
               const ffi::String& scoring, bool normalize, double scale, int64_t num_groups, int64_t top_groups,
               const ffi::String& group_score, ffi::TensorView topk_weights, ffi::TensorView topk_ids) {
  const MoeRouteArguments arguments{.logits = view("logits", logits),
                                    .bias = view("bias", bias),
                                    .image_bias = view("image_bias", image_bias),
                                    .image_mask = view_mask("moe_route: image_mask", image_mask),
                                    .token_ids = view("token_ids", token_ids),
                                    .hash_table = view("hash_table", hash_table),
                                    .top_k = top_k,
                                    .scoring = parse_scoring(scoring.c_str()),
                                    .normalize = normalize,
                                    .scale = static_cast<float>(scale),
                                    .num_groups = num_groups,
                                    .top_groups = top_groups,
                                    .group_score = parse_group_score(group_score.c_str()),
                                    .topk_weights = view("topk_weights", topk_weights),
                                    .topk_ids = view("topk_ids", topk_ids)};
  narrows::moe_route(torch_context(arguments.logits.device), arguments);
}

template <void (*kOperator)(const Context&, const FusedMoeArguments&)>
void fused_moe(ffi::TensorView x, const OptionalTensor& x_scale, ffi::TensorView gate_up,
               const ffi::Shape& gate_up_descriptor, ffi::TensorView down, const ffi::Shape& down_descriptor,
               const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias, const ffi::String& activation,
               double swiglu_limit, ffi::TensorView topk_weights, ffi::TensorView topk_ids, bool weights_on_input,
               ffi::TensorView out) {
  const FusedMoeArguments arguments{.x = view("x", x),
                                    .w_gate_up = view(gate_up, gate_up_descriptor),
                                    .w_down = view(down, down_descriptor),
                                    .topk_weights = view("topk_weights", topk_weights),
                                    .topk_ids = view("topk_ids", topk_ids),
                                    .swiglu_limit = static_cast<float>(swiglu_limit),
                                    .out = view("out", out),
                                    .x_scale = view("x.scale", x_scale),
                                    .activation = parse_activation({activation.data(), activation.size()}),
                                    .gate_up_bias = view("gate_up_bias", gate_up_bias),
                                    .down_bias = view("down_bias", down_bias),
                                    .weights_on_input = weights_on_input};
  kOperator(torch_context(arguments.x.device), arguments);
}

void batched_moe(ffi::TensorView x, const OptionalTensor& x_scale, ffi::TensorView gate_up,
                 const ffi::Shape& gate_up_descriptor, ffi::TensorView down, const ffi::Shape& down_descriptor,
                 const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias, const ffi::String& activation,
                 double swiglu_limit, ffi::TensorView counts, const ffi::Optional<int64_t>& expected_rows,
                 ffi::TensorView out) {
  const BatchedMoeArguments arguments{
      .x = view("x", x),
      .w_gate_up = view(gate_up, gate_up_descriptor),
      .w_down = view(down, down_descriptor),
      .counts = view("counts", counts),
      .out = view("out", out),
      .x_scale = view("x.scale", x_scale),
      .activation = parse_activation({activation.data(), activation.size()}),
      .swiglu_limit = static_cast<float>(swiglu_limit),
      .gate_up_bias = view("gate_up_bias", gate_up_bias),
      .down_bias = view("down_bias", down_bias),
      .expected_rows = expected_rows.has_value() ? std::optional(expected_rows.value()) : std::nullopt};
  narrows::batched_moe(torch_context(arguments.x.device), arguments);
}

}  // namespace

NARROWS_EXPORT(moe_route, moe_route);
NARROWS_EXPORT(fused_moe, fused_moe<narrows::fused_moe>);
NARROWS_EXPORT(offloaded_moe, fused_moe<detail::offloaded_moe>);
NARROWS_EXPORT(batched_moe, batched_moe);

}  // namespace narrows::bindings
