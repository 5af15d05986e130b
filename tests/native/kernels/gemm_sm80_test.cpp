// The mma.sync GEMM with each of its tiles, whether or not the heuristics would pick it.
#include "kernels/gemm/sm80/plan.h"
#include "support/forced.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

using gemm::sm80::TileConfig;

class Sm80Kernels : public LayerTest {
 protected:
  void TearDown() override {
    force(std::nullopt);
    LayerTest::TearDown();
  }

  /// Runs each of `tiles` in every shape that is compiled and fits.
  static void check_kinds(const Shape& mnk, std::initializer_list<TileConfig> tiles, DType out_dtype,
                          DType dtype = DType::kBFloat16) {
    const Forced sm80(context(), "linear", "sm80");
    for (const WeightKind& kind : kWeightKinds) {
      const Layer layer = random_layer(kind, mnk, dtype);
      for (TileConfig tile : tiles) {
        int fitting = 0;
        for (tile.shape = 0; tile.shape < gemm::sm80::kTileShapeCount; ++tile.shape) {
          force(tile);
          try {
            EXPECT_TRUE(close_to(layer.run(out_dtype, sm80), layer.want, layer.share))
                << kind.name << ", shape " << tile.shape << ", stream-K " << tile.stream_k << ", CTAs per SM "
                << tile.ctas_per_sm;
            ++fitting;
          } catch (const std::invalid_argument& error) {
            EXPECT_STREQ(error.what(), "the forced tile does not fit this GEMM");
          }
        }
        EXPECT_GT(fitting, 0) << kind.name;
      }
    }
  }

 private:
  static void force([[maybe_unused]] std::optional<TileConfig> tile) {
    if constexpr (NARROWS_WITH_SM80) gemm::sm80::force_tile_config(tile);
  }
};

// Each size ends inside a tile, and K inside a chunk of 16 bytes.

TEST_P(Sm80Kernels, TransposedEpilogue) {
  check_kinds({270, 264, 301}, {{}}, DType::kBFloat16);
  check_kinds({9, 388, 128}, {{}}, DType::kFloat16, DType::kFloat16);
}

TEST_P(Sm80Kernels, ElementEpilogue) {
  check_kinds({140, 259, 300}, {{}}, DType::kFloat32);
  check_kinds({70, 261, 100}, {{}}, DType::kFloat16);
}

TEST_P(Sm80Kernels, MoreKBlocksThanStages) {
  check_kinds({20, 136, 1500}, {{.early_stages = 0}, {.ctas_per_sm = 2, .early_stages = 3}}, DType::kFloat16);
}

TEST_P(Sm80Kernels, StreamK) {
  // Many CTAs for a tile, and then several tiles for a CTA.
  check_kinds({21, 259, 3500}, {{.stream_k = true}, {.ctas_per_sm = 2, .stream_k = true}}, DType::kFloat32);
  check_kinds({70, 9000, 300}, {{.stream_k = true}}, DType::kBFloat16);
}

TEST_P(Sm80Kernels, SeveralWaves) { check_kinds({390, 9000, 70}, {{}}, DType::kBFloat16); }

NARROWS_TEST_ON(Sm80Kernels, sm80_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Sm80Kernels);

}  // namespace
}  // namespace narrows::test
