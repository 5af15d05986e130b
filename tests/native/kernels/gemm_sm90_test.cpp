// The Hopper GEMM with each of its tile configs, whether or not the heuristics would pick it.
#include "core/check.h"
#include "kernels/gemm/operands.h"
#include "kernels/gemm/sm90/plan.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

using gemm::sm90::TileConfig;

class HopperKernels : public LayerTest {
 protected:
  void TearDown() override {
    force(std::nullopt);
    LayerTest::TearDown();
  }

  /// Runs `tile` with every block_n that is compiled and fits.
  static void check_tiles(const Layer& layer, TileConfig tile, DType out_dtype) {
    int fitting = 0;
    for (int block_n = 16; block_n <= 256; block_n += 16) {
      tile.block_n = block_n;
      force(tile);
      try {
        EXPECT_TRUE(layer.is_right(out_dtype)) << to_string(tile);
        ++fitting;
      } catch (const std::invalid_argument& error) {
        EXPECT_STREQ(error.what(), "the forced tile does not fit this GEMM");
      }
    }
    EXPECT_GT(fitting, 0) << to_string(tile);
  }

  static void check_kinds(const Shape& mnk, std::initializer_list<TileConfig> tiles, DType out_dtype) {
    for (const WeightKind& kind : kWeightKinds) {
      SCOPED_TRACE(kind.name);
      const Layer layer = random_layer(kind, mnk, DType::kBFloat16);
      for (const TileConfig& tile : tiles) check_tiles(layer, tile, out_dtype);
    }
  }

  static bool can_stream_k(const WeightKind& kind) {
    const Layer layer = random_layer(kind, {1, 8, 256}, DType::kBFloat16);
    return gemm::sm90::configure({describe_gemm(layer.arguments.weight, 1).b.format}).can_stream_k();
  }

 private:
  static void force([[maybe_unused]] std::optional<TileConfig> tile) {
    if constexpr (NARROWS_WITH_SM90) gemm::sm90::force_tile_config(tile);
  }

  static std::string to_string(const TileConfig& tile) {
    return concat("block_n ", tile.block_n, ", swap_ab ", tile.swap_ab, ", multicast ", tile.multicast, ", split_k ",
                  tile.split_k, ", stream_k ", tile.stream_k, ", CTAs per SM ", tile.ctas_per_sm);
  }
};

// Each size ends inside a tile, and the odd count of channel tiles leaves the last multicast half empty.

TEST_P(HopperKernels, TmaEpilogue) { check_kinds({270, 264, 300}, {{}, {.multicast = 2}}, DType::kBFloat16); }

TEST_P(HopperKernels, Unswapped) {
  for (const WeightKind& kind : kWeightKinds) {
    if (!kind.has_plain_codes()) continue;
    SCOPED_TRACE(kind.name);
    // Enough rows for a tile to start at each offset in a scale block, and then enough K blocks to refill the lanes'
    // scales.
    check_tiles(random_layer(kind, {140, 648, 300}, DType::kBFloat16), {.swap_ab = false}, DType::kBFloat16);
    check_tiles(random_layer(kind, {300, 200, 1100}, DType::kBFloat16), {.swap_ab = false, .multicast = 2},
                DType::kBFloat16);
    check_tiles(random_layer(kind, {20, 264, 4300}, DType::kBFloat16), {.swap_ab = false}, DType::kFloat16);
    check_tiles(random_layer(kind, {140, 264, 1100}, DType::kBFloat16), {.swap_ab = false, .split_k = 3},
                DType::kBFloat16);
  }
}

TEST_P(HopperKernels, GenericEpilogue) {
  check_kinds({270, 259, 300}, {{}, {.multicast = 2}}, DType::kFloat32);
  check_kinds({270, 261, 300}, {{}}, DType::kFloat16);
}

TEST_P(HopperKernels, SplitK) {
  check_kinds({70, 259, 1100}, {{.split_k = 3}, {.split_k = 8}}, DType::kFloat32);
  check_kinds({270, 264, 1100}, {{.split_k = 2}, {.multicast = 2, .split_k = 4}}, DType::kBFloat16);
}

TEST_P(HopperKernels, StreamK) {
  for (const WeightKind& kind : kWeightKinds) {
    if (!can_stream_k(kind)) continue;
    SCOPED_TRACE(kind.name);
    // Many CTAs for a tile, and then several tiles for a CTA.
    const Layer deep = random_layer(kind, {21, 259, 3500}, DType::kBFloat16);
    check_tiles(deep, {.stream_k = true}, DType::kFloat32);
    check_tiles(deep, {.stream_k = true, .ctas_per_sm = 2}, DType::kFloat16);
    check_tiles(random_layer(kind, {140, 17288, 300}, DType::kBFloat16), {.stream_k = true}, DType::kBFloat16);
  }
}

TEST_P(HopperKernels, MoreKBlocksThanStages) {
  check_kinds({20, 136, 3500}, {{.pdl_lead_bytes = 0, .prefetch_bytes = 40000}, {.ctas_per_sm = 2}, {.multicast = 2}},
              DType::kFloat16);
}

TEST_P(HopperKernels, SeveralWaves) { check_kinds({260, 8584, 130}, {{.multicast = 2}}, DType::kBFloat16); }

TEST_P(HopperKernels, CublasLtAgreesWhereItIsInstalled) {
  Context cublaslt = context();
  cublaslt.gemm_backend = GemmBackend::kCublasLt;
  for (const WeightKind& kind : kWeightKinds) {
    if (!kind.has_plain_codes()) continue;
    const Layer layer = random_layer(kind, {36, 144, 400}, DType::kBFloat16);
    for (const DType out_dtype : {DType::kFloat32, DType::kBFloat16}) {
      try {
        EXPECT_TRUE(close_to(layer.run(out_dtype, cublaslt), layer.want, layer.share)) << kind.name;
      } catch (const std::invalid_argument& refusal) {
        if (std::string_view(refusal.what()).ends_with("was not found")) GTEST_SKIP() << refusal.what();
        ADD_FAILURE() << kind.name << ": " << refusal.what();
      }
    }
  }
}

NARROWS_TEST_ON(HopperKernels, sm90_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HopperKernels);

/// The same kernels on a few tiles, for racecheck, whose time grows with the traffic in shared memory.
class FewTiles : public HopperKernels {
 protected:
  /// With one kind of weight for each weight format, and one more for int4's faster widener.
  static void check_kernels(const Shape& mnk, const TileConfig& tile, DType out_dtype) {
    for (const int kind : {1, 3, 5, 6, 8, 9, 11, 13, 14, 15, 17, 18, 19}) {
      if (!tile.swap_ab && !kWeightKinds[kind].has_plain_codes()) continue;
      if (tile.stream_k && !can_stream_k(kWeightKinds[kind])) continue;
      SCOPED_TRACE(kWeightKinds[kind].name);
      check_tiles(random_layer(kWeightKinds[kind], mnk, DType::kBFloat16), tile, out_dtype);
    }
  }
};

TEST_P(FewTiles, Swapped) { check_kernels({12, 72, 200}, {}, DType::kBFloat16); }

TEST_P(FewTiles, Unswapped) { check_kernels({12, 56, 200}, {.swap_ab = false}, DType::kBFloat16); }

TEST_P(FewTiles, Multicast) { check_kernels({12, 136, 200}, {.multicast = 2}, DType::kBFloat16); }

TEST_P(FewTiles, PipelineWraps) { check_kernels({12, 72, 1300}, {}, DType::kBFloat16); }

TEST_P(FewTiles, SplitK) { check_kernels({12, 67, 200}, {.split_k = 2}, DType::kFloat32); }

TEST_P(FewTiles, StreamK) { check_kernels({12, 72, 200}, {.stream_k = true}, DType::kBFloat16); }

NARROWS_TEST_ON(FewTiles, sm90_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(FewTiles);

}  // namespace
}  // namespace narrows::test
