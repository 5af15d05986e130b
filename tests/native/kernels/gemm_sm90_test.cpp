// The Hopper matrix product under each of its launch plans, whether or not the cost model would pick it.
#include "core/check.h"
#include "kernels/gemm/sm90/plan.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

using sm90::Choice;

class HopperKernels : public LayerTest {
 protected:
  void TearDown() override {
    force(std::nullopt);
    LayerTest::TearDown();
  }

  /// Runs `choice` with every width that it fits.
  static void check_tiles(const Layer& layer, Choice choice, DType out_dtype) {
    int fitting = 0;
    for (const int width : sm90::kWidths) {
      choice.width = width;
      force(choice);
      try {
        EXPECT_TRUE(layer.is_right(out_dtype)) << describe(choice);
        ++fitting;
      } catch (const std::invalid_argument& error) {
        EXPECT_STREQ(error.what(), "the forced launch plan does not fit this product");
      }
    }
    EXPECT_GT(fitting, 0) << describe(choice);
  }

  static void check_kinds(const Shape& mnk, std::initializer_list<Choice> choices, DType out_dtype) {
    for (const WeightKind& kind : kWeightKinds) {
      SCOPED_TRACE(kind.name);
      const Layer layer = random_layer(kind, mnk, DType::kBFloat16);
      for (const Choice& choice : choices) check_tiles(layer, choice, out_dtype);
    }
  }

 private:
  static void force([[maybe_unused]] std::optional<Choice> choice) {
    if constexpr (kBuiltWithCuda) sm90::force_choice(choice);
  }

  static std::string describe(const Choice& choice) {
    return concat("width ", choice.width, ", tokens left ", choice.tokens_left, ", pair ", choice.pair, ", split ",
                  choice.split, ", blocks per SM ", choice.blocks_per_sm);
  }
};

// Each size ends inside a tile, and the odd count of row tiles leaves the last pair half empty.

TEST_P(HopperKernels, StagedStores) { check_kinds({270, 264, 300}, {{}, {.pair = 2}}, DType::kBFloat16); }

TEST_P(HopperKernels, TokensOnTheLeft) {
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW4A8Dynamic) continue;
    SCOPED_TRACE(kind.name);
    // Enough rows for a tile to start at each place in a block, and then enough slices to refill the lanes' scales.
    check_tiles(random_layer(kind, {140, 648, 300}, DType::kBFloat16), {.tokens_left = true}, DType::kBFloat16);
    check_tiles(random_layer(kind, {300, 200, 1100}, DType::kBFloat16), {.tokens_left = true, .pair = 2},
                DType::kBFloat16);
    check_tiles(random_layer(kind, {20, 264, 4300}, DType::kBFloat16), {.tokens_left = true}, DType::kFloat16);
    check_tiles(random_layer(kind, {140, 264, 1100}, DType::kBFloat16), {.tokens_left = true, .split = 3},
                DType::kBFloat16);
  }
}

TEST_P(HopperKernels, StoresByPatches) {
  check_kinds({270, 259, 300}, {{}, {.pair = 2}}, DType::kFloat32);
  check_kinds({270, 261, 300}, {{}}, DType::kFloat16);
}

TEST_P(HopperKernels, SplitsOfK) {
  check_kinds({70, 259, 1100}, {{.split = 3}, {.split = 8}}, DType::kFloat32);
  check_kinds({270, 264, 1100}, {{.split = 2}, {.pair = 2, .split = 4}}, DType::kBFloat16);
}

TEST_P(HopperKernels, MoreSlicesThanStages) {
  check_kinds({20, 136, 3500}, {{.release_lead = 0, .paced_bytes = 40000}, {.blocks_per_sm = 2}, {.pair = 2}},
              DType::kFloat16);
}

TEST_P(HopperKernels, SeveralJobsForEachBlock) { check_kinds({260, 8584, 130}, {{.pair = 2}}, DType::kBFloat16); }

TEST_P(HopperKernels, CublasLtAgreesWhereItIsInstalled) {
  Context cublaslt = context();
  cublaslt.gemm_backend = GemmBackend::kCublasLt;
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW4A8Dynamic) continue;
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

NARROWS_TEST_ON(HopperKernels, gpu_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HopperKernels);

/// The same kernels on a few tiles, for racecheck, whose time grows with the traffic in shared memory.
class FewTiles : public HopperKernels {
 protected:
  /// With one kind of weight for each kind of kernel.
  static void check_kernels(const Shape& mnk, const Choice& choice, DType out_dtype) {
    for (const int kind : {1, 3, 5, 8, 9}) {
      if (choice.tokens_left && kWeightKinds[kind].scheme == Scheme::kW4A8Dynamic) continue;
      SCOPED_TRACE(kWeightKinds[kind].name);
      check_tiles(random_layer(kWeightKinds[kind], mnk, DType::kBFloat16), choice, out_dtype);
    }
  }
};

TEST_P(FewTiles, WeightsOnTheLeft) { check_kernels({12, 72, 200}, {}, DType::kBFloat16); }

TEST_P(FewTiles, TokensOnTheLeft) { check_kernels({12, 56, 200}, {.tokens_left = true}, DType::kBFloat16); }

TEST_P(FewTiles, Pairs) { check_kernels({12, 136, 200}, {.pair = 2}, DType::kBFloat16); }

TEST_P(FewTiles, LapsOfTheRing) { check_kernels({12, 72, 1300}, {}, DType::kBFloat16); }

TEST_P(FewTiles, SplitsOfK) { check_kernels({12, 67, 200}, {.split = 2}, DType::kFloat32); }

NARROWS_TEST_ON(FewTiles, gpu_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(FewTiles);

}  // namespace
}  // namespace narrows::test
