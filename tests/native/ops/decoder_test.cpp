// gqa_attention against its reference, and decoder_blocks on a prompt against the same tokens one at a time.
#include <cstring>
#include <vector>

#include "core/portable.h"
#include "core/views.h"
#include "support/forced.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

constexpr DType kFloat = DType::kFloat32;

class Decoder : public TargetTest {
 protected:
  /// `sizes` are T, H_kv, H / H_kv and D. The cache is poisoned.
  static GqaAttentionArguments attention_call(const Shape& sizes, DType cache_dtype) {
    const auto [tokens, kv_heads, group, dim] = std::array{sizes[0], sizes[1], sizes[2], sizes[3]};
    const int64_t pages = ceil_div(tokens, kGqaPageTokens);
    return {.qkv = random_floats(kFloat, {tokens, (group + 2) * kv_heads * dim}, -2, 2),
            .key_cache = poisoned(cache_dtype, {pages, kv_heads, dim, kGqaPageTokens}),
            .value_cache = poisoned(cache_dtype, {pages, kv_heads, kGqaPageTokens, dim}),
            .cos = random_floats(kFloat, {tokens, dim / 2}),
            .sin = random_floats(kFloat, {tokens, dim / 2}),
            .out = poisoned(kFloat, {tokens, group * kv_heads * dim})};
  }

  static Projection projection(Shape shape, Scheme scheme) {
    const QuantizedWeight weight = quantize_weight(context(), random_floats(kFloat, shape, -0.1F, 0.1F), scheme, 32);
    return {weight, random_floats(DType::kBFloat16, replace_last(shape, 1))};
  }

  /// Of width 96, with four heads and two KV heads of 16.
  static DecoderBlock block(Scheme scheme, bool has_router) {
    DecoderBlock result = {random_floats(kFloat, {96}),
                           random_floats(DType::kFloat16, {96}),
                           projection({128, 96}, scheme),
                           projection({96, 64}, scheme),
                           projection(has_router ? Shape{11, 64, 96} : Shape{320, 96}, scheme),
                           projection(has_router ? Shape{11, 96, 32} : Shape{96, 160}, scheme)};
    if (has_router) result.router = Router{random_floats(DType::kBFloat16, {11, 96}), 3};
    return result;
  }

  static DecoderArguments decoder_call(std::span<const DecoderBlock> blocks, int64_t tokens) {
    const auto count = static_cast<int64_t>(blocks.size());
    const int64_t pages = ceil_div(tokens, kGqaPageTokens);
    return {.blocks = blocks,
            .x = random_floats(kFloat, {tokens, 96}),
            .key_cache = poisoned(DType::kFloat16, {count, pages, 2, 16, kGqaPageTokens}),
            .value_cache = poisoned(DType::kFloat16, {count, pages, 2, kGqaPageTokens, 16}),
            .cos = random_floats(kFloat, {tokens, 8}),
            .sin = random_floats(kFloat, {tokens, 8}),
            .out = poisoned(kFloat, {tokens, 96})};
  }
};

TEST_P(Decoder, AttentionMatchesTheReference) {
  int variant = 0;
  for (const Shape& sizes : {Shape{1, 1, 1, 16}, {70, 3, 3, 64}, {37, 1, 7, 48}, {40, 2, 1, 128}, {5, 1, 2, 512}}) {
    for (const std::optional<int64_t> window : {std::optional<int64_t>(), {1}, {3}, {33}}) {
      GqaAttentionArguments call = attention_call(sizes, ++variant % 3 == 0 ? DType::kBFloat16 : DType::kFloat16);
      call.window = window;
      if (variant % 2 == 0) call.q_norm = call.k_norm = random_floats(kFloatTypes[variant % 3], {sizes[3]});
      gqa_attention(context(), call);
      const GqaAttentionArguments got = call;
      call.key_cache = poisoned(call.key_cache.dtype, call.key_cache.shape);
      call.value_cache = poisoned(call.value_cache.dtype, call.value_cache.shape);
      call.out = poisoned(kFloat, call.out.shape);
      gqa_attention(Forced(context(), "gqa_attention"), call);
      EXPECT_TRUE(same_bits(got.key_cache, call.key_cache)) << sizes;
      EXPECT_TRUE(same_bits(got.value_cache, call.value_cache)) << sizes;
      EXPECT_TRUE(close_to(got.out, call.out, 1e-5F)) << sizes << ' ' << window.value_or(0);
    }
  }
}

TEST_P(Decoder, ANanReachesNoEarlierToken) {
  const GqaAttentionArguments call = attention_call({9, 1, 1, 16}, DType::kFloat16);
  gqa_attention(context(), call);
  const Tensor want = download(narrow(call.out, 0, 0, 4));
  std::memset(select(call.qkv, 4).data, 0xFF, call.qkv.shape[1] * sizeof(float));
  gqa_attention(context(), call);
  EXPECT_TRUE(same_bits(narrow(call.out, 0, 0, 4), want));
  EXPECT_TRUE(same_bits(narrow(call.out, 0, 4, 5), poisoned(kFloat, {5, 16})));
}

TEST_P(Decoder, StepsHaveTheBitsOfAPrompt) {
  for (const Scheme scheme :
       {Scheme::kW8A8Dynamic, Scheme::kW4A8Dynamic, Scheme::kFp8Block, Scheme::kW4A16, Scheme::kNvFp4}) {
    std::vector<DecoderBlock> blocks = {block(scheme, false), block(scheme, true)};
    blocks[0].window = 20;
    const DecoderArguments prompt = decoder_call(blocks, 35);
    decoder_blocks(context(), prompt);
    ASSERT_TRUE(close_to(prompt.out, prompt.out, 0)) << "a NaN";
    DecoderArguments step = decoder_call(blocks, 35);
    for (; step.position < 35; ++step.position) {
      step.x = narrow(prompt.x, 0, step.position, 1);
      step.cos = narrow(prompt.cos, 0, step.position, 1);
      step.sin = narrow(prompt.sin, 0, step.position, 1);
      step.out = poisoned(kFloat, {1, 96});
      decoder_blocks({}, step);
      EXPECT_TRUE(same_bits(step.out, narrow(prompt.out, 0, step.position, 1))) << step.position;
    }
  }
}

TEST_P(Decoder, RefusesALaterBlockBeforeItWrites) {
  std::vector<DecoderBlock> blocks = {block(Scheme::kW8A8Dynamic, false), block(Scheme::kW8A8Dynamic, false)};
  DecoderArguments call = decoder_call(blocks, 2);
  call.position = 31;
  EXPECT_TRUE(refuses("decoder_blocks: position must leave room for 2 tokens in a cache of 32, got 31",
                      [&] { decoder_blocks(context(), call); }));
  call.position = 0;
  blocks[1].down = blocks[1].attention_out;
  EXPECT_TRUE(refuses("decoder_blocks: gate_up must have shape [128, 96], got [320, 96]",
                      [&] { decoder_blocks(context(), call); }));
  blocks[1] = block(Scheme::kW8A8Dynamic, true);
  const std::vector experts(11, pack_weight(context(), random_parts({"static", Scheme::kW8A8Static}, 96, 32)));
  blocks[1].down.weight = stack_weights(context(), experts);
  EXPECT_TRUE(refuses("decoder_blocks: experts must quantize their input dynamically, got w8a8_static",
                      [&] { decoder_blocks(context(), call); }));
  EXPECT_TRUE(same_bits(call.key_cache, poisoned(DType::kFloat16, call.key_cache.shape)));
}

NARROWS_TEST_ON(Decoder, cpu_targets());

}  // namespace
}  // namespace narrows::test
