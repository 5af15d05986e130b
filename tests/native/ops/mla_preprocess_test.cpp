// mla_preprocess against its reference.
#include <cmath>
#include <numeric>

#include "formats/floats.h"
#include "kernels/gemm/sm90/plan.h"
#include "support/forced.h"
#include "support/harness.h"

namespace narrows::test {
namespace {

struct Layer {
  std::optional<Scheme> scheme;
  DType dtype;
  int64_t latent;
  int64_t rotary;
  int64_t nope;
  int64_t tokens;
  DType cache_dtype;
  bool split;
};

constexpr int64_t kHidden = 192;
constexpr int64_t kRank = 64;
constexpr int64_t kHeads = 2;

/// Over the elements that are not poison, which must be the same ones.
double relative_error(const Tensor& got_anywhere, const Tensor& want_anywhere) {
  const Tensor got = download(got_anywhere);
  const Tensor want = download(want_anywhere);
  double error = 0;
  double size = 0;
  for (int64_t index = 0; index < want.numel(); ++index) {
    const float ours = load_number(got.data, got.dtype, index);
    const float exact = load_number(want.data, want.dtype, index);
    if (is_nan(ours) && is_nan(exact)) continue;
    error += (ours - exact) * (ours - exact);
    size += exact * exact;
  }
  return std::sqrt(error / size);
}

class MlaPreprocess : public TargetTest {
 protected:
  static Tensor random(DType dtype, const Shape& shape, float low = -1, float high = 1) {
    return upload(random_floats(dtype, shape, low, high));
  }

  static MlaWeights random_weights(const Layer& layer) {
    const auto projection = [&](int64_t n, int64_t k) -> MlaProjection {
      const Tensor matrix = random(layer.dtype, {n, k});
      return layer.scheme ? MlaProjection(quantize_weight(context(), matrix, *layer.scheme, 64)) : matrix;
    };
    const int64_t down_rows = kRank + layer.latent + layer.rotary;
    const int64_t up_rows = kHeads * (layer.nope + layer.rotary);
    return {context(),
            {.qkv_down = projection(down_rows, kHidden),
             .q_norm = random(layer.dtype, {kRank}),
             .q_up = projection(up_rows, kRank),
             .kv_norm = random(DType::kFloat32, {layer.latent}),
             .kv_up = random(layer.dtype, {kHeads * layer.nope, layer.latent}),
             .num_heads = kHeads,
             .q_norm_bias = random(layer.dtype, {kRank}),
             .qkv_down_bias = random(layer.dtype, {down_rows}),
             .q_up_bias = random(DType::kFloat32, {up_rows}),
             .kv_cache_scale = random(DType::kFloat32, {1}, 0.02F, 0.03F),
             .q_scale = random(DType::kFloat32, {kHeads}, 0.5F, 1),
             .rope_interleaved = layer.split}};
  }

  /// The results and the caches. The first token has the last slot, and the last token is padding.
  static std::vector<Tensor> run(const Layer& layer, const MlaWeights& weights, MlaPreprocessArguments arguments,
                                 GemmBackend backend, Context chosen = context()) {
    const int64_t tokens = layer.tokens;
    const int64_t width = layer.latent + (layer.split ? 0 : layer.rotary);
    MlaPreprocessResult out{
        poisoned(layer.cache_dtype, {tokens, kHeads, width}), {}, poisoned(layer.dtype, {tokens, kRank})};
    arguments.kv_cache = poisoned(layer.cache_dtype, {1, tokens - 1, width});
    if (layer.split) {
      out.q_rope = poisoned(layer.dtype, {tokens, kHeads, layer.rotary});
      arguments.rope_cache = poisoned(layer.dtype, {1, tokens - 1, layer.rotary});
      arguments.cache_layout = CacheLayout::kNz;
    }
    chosen.gemm_backend = backend;
    mla_preprocess(chosen, weights, arguments, out);
    return {out.q, out.q_rope.value_or(out.q), *out.q_down, arguments.kv_cache,
            arguments.rope_cache.value_or(arguments.kv_cache)};
  }

  static void expect_as_reference(const Layer& layer, const Context& chosen = context()) {
    const MlaWeights weights = random_weights(layer);
    std::vector<int64_t> slots(layer.tokens);
    std::iota(slots.rbegin(), slots.rend(), -1);
    MlaPreprocessArguments arguments;
    arguments.hidden = random(layer.dtype, {layer.tokens, kHidden});
    arguments.cos = random(layer.dtype, {layer.tokens, layer.rotary / (layer.split ? 1 : 2)});
    arguments.sin = random(layer.dtype, arguments.cos->shape);
    arguments.slot_mapping = upload(Tensor::contiguous(slots.data(), DType::kInt64, {layer.tokens}));
    const std::vector<Tensor> got = run(layer, weights, arguments, GemmBackend::kNative, chosen);
    const std::vector<Tensor> want = run(layer, weights, arguments, GemmBackend::kReference);
    for (size_t part = 0; part < want.size(); ++part) {
      // An output that rounds the other way changes an input code of the next GEMM.
      EXPECT_LE(relative_error(got[part], want[part]), layer.scheme == Scheme::kFp8Block ? 2e-2 : 5e-3)
          << layer.tokens << " tokens, part " << part;
    }
  }
};

TEST_P(MlaPreprocess, IsCloseToTheReference) {
  constexpr DType kBFloat16 = DType::kBFloat16;
  constexpr DType kFloat16 = DType::kFloat16;
  for (const Layer& layer : {Layer{Scheme::kW8A8Dynamic, kBFloat16, 512, 64, 128, 2, kBFloat16, false},
                             {Scheme::kW8A8Dynamic, kFloat16, 64, 32, 32, 67, DType::kInt8, true},
                             {Scheme::kFp8Block, kBFloat16, 192, 96, 96, 11, kBFloat16, true},
                             {Scheme::kW4A8Dynamic, kFloat16, 64, 32, 64, 5, kFloat16, false},
                             {std::nullopt, kBFloat16, 128, 32, 160, 23, DType::kInt8, true},
                             {std::nullopt, kFloat16, 64, 64, 32, 131, kFloat16, false}}) {
    expect_as_reference(layer);
  }
}

TEST_P(MlaPreprocess, BothTilesOfTheMmaSyncAbsorption) {
  if (!GetParam().device.is_cuda()) GTEST_SKIP();
  const Forced any_gpu(context(), "mla_preprocess", "cuda");
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    expect_as_reference({Scheme::kW8A8Dynamic, dtype, 192, 64, 96, 19, dtype, false}, any_gpu);
    expect_as_reference({Scheme::kW8A8Dynamic, dtype, 64, 32, 32, 259, DType::kInt8, true}, any_gpu);
  }
}

TEST_P(MlaPreprocess, FloatProjectionsTakeWideTiles) {
  if constexpr (NARROWS_WITH_SM90) {
    gemm::sm90::force_tile_config(gemm::sm90::TileConfig{.block_n = 128});
    expect_as_reference({std::nullopt, DType::kBFloat16, 64, 32, 32, 9, DType::kBFloat16, false});
    gemm::sm90::force_tile_config(std::nullopt);
  }
}

TEST_P(MlaPreprocess, RefusesStorageOfAnotherLayer) {
  MlaWeights::Packed packed = random_weights({{}, DType::kFloat16, 64, 32, 32, 0, DType::kFloat16, false}).packed();
  packed.storage.shape[0] -= 256;
  EXPECT_TRUE(refuses("MlaWeights: the storage and the projections must be those that the descriptor was made for",
                      [&] { MlaWeights{packed}; }));
}

NARROWS_TEST_ON(MlaPreprocess, all_targets());

}  // namespace
}  // namespace narrows::test
