// Runs a prompt and then a decode step through one Llama block on the CPU, and checks the step against one longer
// prompt.
#include <narrows/narrows.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

namespace {

using narrows::DType;
using narrows::Tensor;

constexpr int64_t kWidth = 256;
constexpr int64_t kIntermediate = 512;
constexpr int64_t kHeads = 4;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kDim = 64;
constexpr int64_t kPrompt = 20;

std::vector<float> random_floats(int64_t count, float deviation) {
  std::mt19937 engine(count);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  std::generate(values.begin(), values.end(), [&] { return normal(engine); });
  return values;
}

Tensor floats(const float* data, const narrows::Shape& shape) {
  return Tensor::contiguous(data, DType::kFloat32, shape);
}

narrows::Projection random_layer(const narrows::Context& context, int64_t rows, int64_t columns) {
  const std::vector<float> weight = random_floats(rows * columns, 0.05F);
  return {narrows::quantize_weight(context, floats(weight.data(), {rows, columns}), narrows::Scheme::kW4A8Dynamic)};
}

/// One sequence in a cache of one page. The caller owns all the memory.
class Sequence {
 public:
  /// Appends `tokens` embeddings, and returns the hidden state of the last.
  std::vector<float> append(const narrows::Context& context, const narrows::DecoderBlock& block, const float* x,
                            int64_t tokens) {
    std::vector<float> cos;
    std::vector<float> sin;
    for (int64_t position = length_; position < length_ + tokens; ++position) {
      for (int64_t i = 0; i < kDim; i += 2) {
        const float angle = static_cast<float>(position) * std::pow(10000.0F, -static_cast<float>(i) / kDim);
        cos.push_back(std::cos(angle));
        sin.push_back(std::sin(angle));
      }
    }
    std::vector<float> out(kWidth);
    narrows::decoder_blocks(
        context, {.blocks = {&block, 1},
                  .x = floats(x, {tokens, kWidth}),
                  .key_cache = Tensor::contiguous(keys_.data(), DType::kFloat16, {1, 1, kKvHeads, kDim, kPage}),
                  .value_cache = Tensor::contiguous(values_.data(), DType::kFloat16, {1, 1, kKvHeads, kPage, kDim}),
                  .position = length_,
                  .cos = floats(cos.data(), {tokens, kDim / 2}),
                  .sin = floats(sin.data(), {tokens, kDim / 2}),
                  .out = floats(out.data(), {1, kWidth})});
    length_ += tokens;
    return out;
  }

 private:
  static constexpr int64_t kPage = narrows::kGqaPageTokens;
  std::vector<uint16_t> keys_ = std::vector<uint16_t>(kKvHeads * kDim * kPage);
  std::vector<uint16_t> values_ = keys_;
  int64_t length_ = 0;
};

}  // namespace

int main() try {
  const auto pool = narrows::make_thread_pool(2);
  const narrows::Context context{.executor = pool.get()};
  const std::vector<float> ones(kWidth, 1);
  const narrows::DecoderBlock block = {.attention_norm = floats(ones.data(), {kWidth}),
                                       .mlp_norm = floats(ones.data(), {kWidth}),
                                       .qkv = random_layer(context, (kHeads + 2 * kKvHeads) * kDim, kWidth),
                                       .attention_out = random_layer(context, kWidth, kHeads * kDim),
                                       .gate_up = random_layer(context, 2 * kIntermediate, kWidth),
                                       .down = random_layer(context, kWidth, kIntermediate)};
  const std::vector<float> x = random_floats((kPrompt + 1) * kWidth, 1);

  Sequence sequence;
  sequence.append(context, block, x.data(), kPrompt);
  const std::vector<float> step = sequence.append(context, block, x.data() + kPrompt * kWidth, 1);
  const bool agree = step == Sequence().append(context, block, x.data(), kPrompt + 1);
  std::cout << "the step " << (agree ? "equals" : "differs from") << " the end of the longer prompt\n";
  return agree ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
