// The pre-norm blocks of Llama, Mistral, Qwen and their mixtures, on the CPU. See docs/decoder.md.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "narrows/activation.h"
#include "narrows/context.h"
#include "narrows/gqa_attention.h"
#include "narrows/tensor.h"
#include "narrows/weight.h"

namespace narrows {

struct Projection {
  QuantizedWeight weight;
  /// Floats, one for each of its rows.
  std::optional<Tensor> bias = {};
};

/// Chooses each token's `top_k` experts by a softmax.
struct Router {
  /// Floats [E, W].
  Tensor weight;
  int64_t top_k = 0;
  /// Whether the chosen experts' weights are divided by their sum.
  bool normalize = true;
};

/// W is the hidden size. What is not described here is as in GqaAttentionArguments.
struct DecoderBlock {
  /// Floats [W]: the weights of the RMSNorms before the attention and before the MLP.
  Tensor attention_norm;
  Tensor mlp_norm;
  /// [(H + 2 H_kv) · D, W] and [W, H · D].
  Projection qkv;
  Projection attention_out;
  /// [2I, W] with the gate's rows first, and [W, I]. With a router, each has a first axis E.
  Projection gate_up;
  Projection down;
  std::optional<Router> router = {};
  std::optional<Tensor> q_norm = {};
  std::optional<Tensor> k_norm = {};
  std::optional<int64_t> window = {};
};

/// All tensors, the blocks' included, are contiguous and on the CPU.
struct DecoderArguments {
  /// At least one.
  std::span<const DecoderBlock> blocks;
  /// float32 [T, W]: the embeddings of the sequence's next tokens.
  Tensor x;
  /// Those of gqa_attention, with a first axis for the blocks.
  Tensor key_cache;
  Tensor value_cache;
  int64_t position = 0;
  Tensor cos;
  Tensor sin;
  /// float32 [R, W], with R at most T: the hidden states of the last R tokens, before the model's final norm.
  Tensor out;
  /// Of every norm.
  float eps = 1e-6F;
  std::optional<float> softmax_scale = {};
  Activation activation = Activation::kSilu;
};

/// Runs a prompt or a decode step through the blocks: h = x + attention(norm(x)), and then h + mlp(norm(h)).
void decoder_blocks(const Context& context, const DecoderArguments& arguments);

}  // namespace narrows
