// Each of the dense GEMV's kernels, whether or not it would be chosen.
#include "support/forced.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

class Gemv : public LayerTest {
 protected:
  static void check_kinds(const Shape& mnk, DType dtype) {
    const Forced gemv(context(), "linear", "cuda_gemv");
    for (const WeightKind& kind : kWeightKinds) {
      const Layer layer = random_layer(kind, mnk, dtype);
      EXPECT_TRUE(close_to(layer.run(dtype, gemv), layer.want, layer.share)) << kind.name;
    }
  }
};

TEST_P(Gemv, UpToEightTokens) {
  check_kinds({3, 32, 208}, DType::kBFloat16);
  check_kinds({8, 16, 16}, DType::kFloat32);
  check_kinds({1, 16, 12304}, DType::kFloat16);  // More K blocks than stages, and a quantizer of its own.
}

TEST_P(Gemv, UpToSixteenTokens) {
  check_kinds({9, 48, 144}, DType::kBFloat16);
  check_kinds({16, 16, 400}, DType::kFloat16);
}

NARROWS_TEST_ON(Gemv, gpu_targets());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Gemv);

}  // namespace
}  // namespace narrows::test
