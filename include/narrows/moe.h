// Mixture of experts: the choice of each token's experts, and their weighted sum. See docs/ops/moe.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "narrows/activation.h"
#include "narrows/context.h"
#include "narrows/tensor.h"
#include "narrows/weight.h"

namespace narrows {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

/// Accepts "softmax", "sigmoid" and "sqrt_softplus".
Scoring parse_scoring(std::string_view name);

/// What a group of experts is worth: its two largest choice values together, or its largest.
enum class GroupScore { kTop2Sum, kMax };

/// Accepts "top2_sum" and "max".
GroupScore parse_group_score(std::string_view name);

/// Inputs may have any strides.
struct MoeRouteArguments {
  /// A float [T, E], with E at most 2048.
  Tensor logits;
  /// float32 [E]. It steers the choice, and never the weights.
  std::optional<Tensor> bias;
  /// Both or neither: float32 [E], and uint8 [T]. A row whose byte is not 0 uses this bias instead, and is not hashed.
  std::optional<Tensor> image_bias;
  std::optional<Tensor> image_mask;
  /// Both or neither: int32 or int64 [T], and the int32 [V, top_k] that fixes the experts of each token id.
  std::optional<Tensor> token_ids;
  std::optional<Tensor> hash_table;
  /// 1 to 32.
  int64_t top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool normalize = true;
  float scale = 1;
  /// Experts are chosen from the best `top_groups` of `num_groups` equal, consecutive groups.
  int64_t num_groups = 1;
  int64_t top_groups = 1;
  GroupScore group_score = GroupScore::kTop2Sum;
  /// The results: contiguous float32 and int32 [T, top_k].
  Tensor topk_weights;
  Tensor topk_ids;
};

/// Chooses each row's best experts by score plus bias, the best first and ties to the lower one.
void moe_route(const Context& context, const MoeRouteArguments& arguments);

/// Inputs may have any strides.
struct FusedMoeArguments {
  /// A float [T, H], or with `x_scale` the codes that w_gate_up's scheme would make.
  Tensor x;
  /// [E, 2I, H], the gate's rows first, and [E, H, I]. Each may have any scheme but w8a8_static. E is at most 4096.
  QuantizedWeight w_gate_up;
  QuantizedWeight w_down;
  /// A float [T, k], and int32 or int64 [T, k]. An id outside 0 to E - 1 adds nothing, whatever its weight.
  Tensor topk_weights;
  Tensor topk_ids;
  /// A positive L: the gate is at most L, and the up projection within ±L.
  std::optional<float> swiglu_limit;
  /// A contiguous float [T, H]. If `x` is a float, this has its type, and may be `x` itself.
  Tensor out;
  /// As in LinearArguments.
  std::optional<Tensor> x_scale = {};
  Activation activation = Activation::kSilu;
  /// Floats [E, 2I] and [E, H].
  std::optional<Tensor> gate_up_bias = {};
  std::optional<Tensor> down_bias = {};
  /// Whether topk_weights multiply each expert's input, as in Llama 4, and not its output.
  bool weights_on_input = false;
};

/// out[t] = Σ_i topk_weights[t, i] · down(activation(gate(x[t])) · up(x[t])), in the expert topk_ids[t, i].
void fused_moe(const Context& context, const FusedMoeArguments& arguments);

/// Tokens that are grouped by expert already, as DeepEP's low-latency mode delivers them. What is not described here is
/// as in FusedMoeArguments.
struct BatchedMoeArguments {
  /// [E, R, H]. Expert e has its first counts[e] rows, and the rest may hold anything.
  Tensor x;
  QuantizedWeight w_gate_up;
  QuantizedWeight w_down;
  /// int32 [E]. Each is clamped to between 0 and R.
  Tensor counts;
  /// [E, R, H]. Rows past an expert's count are not written.
  Tensor out;
  std::optional<Tensor> x_scale = {};
  Activation activation = Activation::kSilu;
  std::optional<float> swiglu_limit = {};
  std::optional<Tensor> gate_up_bias = {};
  std::optional<Tensor> down_bias = {};
  /// A hint for the choice of tiles: the average count. Unset means R.
  std::optional<int64_t> expected_rows = {};
};

/// out[e, r] = down(activation(gate(x[e, r])) · up(x[e, r])), in expert e.
void batched_moe(const Context& context, const BatchedMoeArguments& arguments);

}  // namespace narrows
