// A block is eight calls of other operators, of which the four GEMMs and the attention use the threads.
#include <cstdint>

#include "core/views.h"
#include "kernels/gemm/operands.h"
#include "narrows/detail/float_steps.h"
#include "narrows/fused_quantize.h"
#include "narrows/linear.h"
#include "narrows/moe.h"
#include "ops/decoder/checks.h"
#include "ops/decoder/router.h"
#include "runtime/device_call.h"

namespace narrows {
namespace {

/// A prompt goes through all the blocks so many tokens at a time, which bounds its scratch memory.
constexpr int64_t kChunkTokens = 512;

/// A projection's: floats, or codes and their scales.
struct Input {
  Tensor values;
  std::optional<Tensor> scale = {};
};

/// The tokens `first` to first + count - 1 of a call, on their way through the blocks.
class Chunk {
 public:
  Chunk(const DeviceCall& call, const DecoderArguments& arguments, int64_t first, int64_t count)
      : call_(call), arguments_(arguments), first_(first), residual_(floats(count, arguments.x.shape[1])) {
    call.copy(narrow(arguments.x, 0, first, count), residual_);
  }

  /// Writes the hidden states of its last tokens, as many as `out` has rows.
  void run(const Tensor& out) {
    const auto blocks = static_cast<int64_t>(arguments_.blocks.size());
    for (int64_t index = 0; index < blocks; ++index) {
      const DecoderBlock& block = arguments_.blocks[index];
      Tensor attended = attend(block, index);
      if (index == blocks - 1) {  // The other tokens have left their keys and values, and are done.
        if (out.shape[0] == 0) return;
        attended = narrow(attended, 0, tokens() - out.shape[0], out.shape[0]);
        residual_ = narrow(residual_, 0, tokens() - out.shape[0], out.shape[0]);
      }
      update_ = project(block.attention_out, {attended});
      update_ = block.router ? run_experts(block, *block.router) : run_mlp(block);
    }
    const auto* residual = static_cast<const float*>(residual_.data);
    const auto* update = static_cast<const float*>(update_.data);
    for (int64_t i = 0, count = out.numel(); i < count; ++i) static_cast<float*>(out.data)[i] = residual[i] + update[i];
  }

 private:
  [[nodiscard]] int64_t tokens() const { return residual_.shape[0]; }

  [[nodiscard]] Tensor floats(int64_t rows, int64_t columns) const {
    return call_.scratch(DType::kFloat32, {rows, columns});
  }

  [[nodiscard]] QuantizedOutput input_of(const Projection& projection) const {
    const Scheme scheme = projection.weight.scheme();
    const CodeFormat format = activation_format(scheme);
    const Shape shape = {tokens(), projection.weight.shape()[-1]};
    return {scheme, call_.scratch(values_dtype(format.type), shape),
            call_.scratch(DType::kFloat32, scale_shape(format, shape))};
  }

  [[nodiscard]] Tensor project(const Projection& projection, const Input& x) const {
    Tensor y = floats(tokens(), projection.weight.shape()[0]);
    linear(call_.context(), {x.values, projection.weight, projection.bias, y, x.scale});
    return y;
  }

  /// Adds the update to the residual, and gives the sum's norm in the form that `reader` takes. Its floats go to any
  /// `kept` too.
  Input normalize(const Tensor& weight, const Projection& reader, const std::optional<Tensor>& kept = {}) {
    const bool has_update = update_.data != nullptr;
    if (!accepts_quantized_input(reader.weight)) {
      const Tensor y = kept ? *kept : floats(tokens(), residual_.shape[1]);
      detail::rms_norm(call_.context(), residual_, has_update ? std::optional(update_) : std::nullopt, weight,
                       arguments_.eps, y);
      return {y};
    }
    RmsNormQuantizeArguments norm = {
        .x = residual_, .weight = weight, .out = input_of(reader), .normalized = kept, .eps = arguments_.eps};
    if (has_update) {
      norm.x = update_;
      norm.residual = norm.residual_out = residual_;
    }
    rms_norm_quantize(call_.context(), norm);
    return {norm.out.values, norm.out.scale};
  }

  [[nodiscard]] Input activate(const Tensor& gate_up, const Projection& reader) const {
    if (!accepts_quantized_input(reader.weight)) {
      const Tensor y = floats(tokens(), gate_up.shape[1] / 2);
      detail::gated_activation(call_.context(), gate_up, arguments_.activation, y);
      return {y};
    }
    const QuantizedOutput gated = input_of(reader);
    gated_quantize(call_.context(), {gate_up, gated, arguments_.activation});
    return {gated.values, gated.scale};
  }

  Tensor attend(const DecoderBlock& block, int64_t index) {
    const Input x = normalize(block.attention_norm, block.qkv);
    Tensor attended = floats(tokens(), block.attention_out.weight.shape()[1]);
    gqa_attention(call_.context(), {.qkv = project(block.qkv, x),
                                    .key_cache = select(arguments_.key_cache, index),
                                    .value_cache = select(arguments_.value_cache, index),
                                    .position = arguments_.position + first_,
                                    .cos = narrow(arguments_.cos, 0, first_, tokens()),
                                    .sin = narrow(arguments_.sin, 0, first_, tokens()),
                                    .out = attended,
                                    .q_norm = block.q_norm,
                                    .k_norm = block.k_norm,
                                    .eps = arguments_.eps,
                                    .softmax_scale = arguments_.softmax_scale,
                                    .window = block.window});
    return attended;
  }

  Tensor run_mlp(const DecoderBlock& block) {
    const Input x = normalize(block.mlp_norm, block.gate_up);
    return project(block.down, activate(project(block.gate_up, x), block.down));
  }

  Tensor run_experts(const DecoderBlock& block, const Router& router) {
    const Tensor normalized = floats(tokens(), residual_.shape[1]);
    const Input x = normalize(block.mlp_norm, block.gate_up, normalized);
    const MoeRouteArguments route = {.logits = router_logits(router.weight, normalized),
                                     .bias = {},
                                     .image_bias = {},
                                     .image_mask = {},
                                     .token_ids = {},
                                     .hash_table = {},
                                     .top_k = router.top_k,
                                     .normalize = router.normalize,
                                     .topk_weights = floats(tokens(), router.top_k),
                                     .topk_ids = call_.scratch(DType::kInt32, {tokens(), router.top_k})};
    moe_route(call_.context(), route);
    Tensor y = floats(tokens(), residual_.shape[1]);
    fused_moe(call_.context(), {.x = x.values,
                                .w_gate_up = block.gate_up.weight,
                                .w_down = block.down.weight,
                                .topk_weights = route.topk_weights,
                                .topk_ids = route.topk_ids,
                                .swiglu_limit = {},
                                .out = y,
                                .x_scale = x.scale,
                                .activation = arguments_.activation,
                                .gate_up_bias = block.gate_up.bias,
                                .down_bias = block.down.bias});
    return y;
  }

  [[nodiscard]] Tensor router_logits(const Tensor& weight, const Tensor& x) const {
    Tensor logits = floats(tokens(), weight.shape[0]);
    const RouterGemm gemm = {static_cast<const float*>(x.data), weight.data,     weight.dtype,
                             static_cast<float*>(logits.data),  weight.shape[0], weight.shape[1]};
    const int64_t rows = tokens();
    cpu::with_current_isa([&](auto isa) {
      call_.for_each_on_host(
          ceil_div(gemm.experts, kRouterTileExperts) * rows, kRouterTileExperts * gemm.width,
          [&](int64_t i) { router_logits_cpu<decltype(isa)::value>(gemm, i % rows, i / rows * kRouterTileExperts); });
    });
    return logits;
  }

  const DeviceCall& call_;
  const DecoderArguments& arguments_;
  int64_t first_;
  /// The hidden state is their sum, which the next norm makes. Before the first block there is no update.
  Tensor residual_;
  Tensor update_;
};

}  // namespace

void decoder_blocks(const Context& context, const DecoderArguments& arguments) {
  check_decoder(arguments);
  const DeviceCall call(context, {});
  if (call.is_dry_run()) return;
  const int64_t tokens = arguments.x.shape[0];
  const int64_t first_output = tokens - arguments.out.shape[0];
  for (int64_t first = 0; first < tokens; first += kChunkTokens) {
    const int64_t end = smaller(first + kChunkTokens, tokens);
    const auto first_row = larger<int64_t>(first - first_output, 0);
    const auto end_row = larger<int64_t>(end - first_output, 0);
    Chunk(call, arguments, first, end - first).run(narrow(arguments.out, 0, first_row, end_row - first_row));
  }
}

}  // namespace narrows
