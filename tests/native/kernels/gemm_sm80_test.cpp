// The mma.sync GEMM with each of its tiles, whether or not the heuristics would pick it.
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/operands.h"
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

/// The same kernels on a few tiles, for racecheck.
using FewSm80Tiles = Sm80Kernels;

TEST_P(FewSm80Tiles, PipelineWraps) { check_kinds({12, 72, 1100}, {{}}, DType::kBFloat16); }

TEST_P(FewSm80Tiles, StreamK) { check_kinds({12, 72, 200}, {{.stream_k = true}}, DType::kFloat16, DType::kFloat16); }

TEST_P(FewSm80Tiles, UnquantizedWeights) {
  constexpr int64_t kM = 70;
  constexpr int64_t kN = 136;
  constexpr int64_t kK = 200;
  const Forced sm80(context(), "linear", "sm80");
  const DeviceCall call(sm80, GetParam().device);
  const Tensor one = upload(random_floats(DType::kFloat32, {1}, 1, 1));
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Tensor x = random_floats(dtype, {kM, kK});
    const Tensor w = random_floats(dtype, {kN, kK});
    const Tensor want = host_tensor(DType::kFloat32, {kM, kN});
    for (int64_t i = 0; i < kM * kN; ++i) {
      float sum = 0;
      for (int64_t k = 0; k < kK; ++k)
        sum += load_float(x.data, dtype, i / kN * kK + k) * load_float(w.data, dtype, i % kN * kK + k);
      store_float(want.data, want.dtype, i, sum);
    }
    const Tensor placed[] = {upload(x), upload(w)};
    GemmParams params;
    set_plain_operands(params, std::nullopt);
    params.m = kM, params.n = kN, params.k = params.a_stride = params.b.row_bytes = 2 * kK;
    params.a = static_cast<const uint8_t*>(placed[0].data);
    params.b.codes = static_cast<const uint8_t*>(placed[1].data);
    params.a_scale = params.b.scale = static_cast<const float*>(one.data);
    params.a_dtype = params.out_dtype = dtype;
    for (int shape = 0; shape < gemm::sm80::kTileShapeCount; ++shape) {
      if (!gemm::sm80::configure(params.b.format, shape).is_compiled()) continue;
      const Tensor got = poisoned(dtype, want.shape);
      params.out = got.data;
      force(TileConfig{.shape = shape});
      run_gemm(Check("linear"), call, params);
      EXPECT_TRUE(close_to(got, want, allowed_share(true, false, call.device()))) << shape;
    }
  }
}

NARROWS_TEST_ON(FewSm80Tiles, sm80_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(FewSm80Tiles);

}  // namespace
}  // namespace narrows::test
