// hc_pre and hc_post against their references on the host.
#include "support/forced.h"
#include "support/residual.h"

namespace narrows::test {
namespace {

class HyperConnections : public TargetTest {
 protected:
  static void check_pre(const ResidualShape& shape, bool shifted, Placement placement) {
    const auto [tokens, streams, width, dtype] = shape;
    const int mixes = streams * (streams + 2);
    const Tensor residual = random_floats(dtype, {tokens, streams, width});
    const Tensor weight = random_floats(DType::kFloat32, {mixes, streams * width}, -0.05F, 0.05F);
    const Tensor scale = random_floats(DType::kFloat32, {3});
    const Tensor bias = random_floats(DType::kFloat32, {mixes});
    const Tensor pre_mix = random_floats(DType::kFloat32, {tokens, streams});
    const HyperMix want{host_tensor(dtype, {tokens, width}), host_tensor(DType::kFloat32, pre_mix.shape),
                        host_tensor(DType::kFloat32, pre_mix.shape),
                        host_tensor(DType::kFloat32, {tokens, streams, streams})};
    hc_pre(Forced(context(), "hc_pre"),
           {residual, weight, scale, bias, shifted ? std::optional(pre_mix) : std::nullopt}, want);

    const auto like = [&](const Tensor& tensor) { return poisoned(tensor.dtype, tensor.shape, {placement.offset}); };
    const HyperMix got{like(want.hidden), like(want.pre), like(want.post), like(want.comb)};
    hc_pre(context(),
           {upload(residual), upload(weight, placement), upload(scale), upload(bias),
            shifted ? std::optional(upload(pre_mix)) : std::nullopt},
           got);
    for (const auto part : {&HyperMix::hidden, &HyperMix::pre, &HyperMix::post, &HyperMix::comb}) {
      EXPECT_TRUE(nearly_same(got.*part, want.*part));
    }
  }
};

TEST_P(HyperConnections, Pre) {
  for (const ResidualShape& shape : kResidualShapes) {
    for (const Placement placement : kPlacements) {
      check_pre(shape, false, placement);
      check_pre(shape, true, placement);
    }
  }
}

TEST_P(HyperConnections, PreInOnePass) {
  if (!GetParam().device.is_cuda()) GTEST_SKIP();
  check_pre({261, 4, 2056, DType::kBFloat16}, false, {});
  check_pre({256, 4, 2056, DType::kFloat16}, true, {});
}

TEST_P(HyperConnections, Post) {
  for (const ResidualShape& shape : kResidualShapes) {
    const auto [tokens, streams, width, dtype] = shape;
    const Tensor hidden = random_floats(dtype, {tokens, width});
    const Tensor residual = random_floats(dtype, {tokens, streams, width});
    const Tensor post = random_floats(DType::kFloat32, {tokens, streams});
    const Tensor comb = random_floats(DType::kFloat32, {tokens, streams, streams});
    const Tensor want = host_tensor(dtype, residual.shape);
    hc_post(Forced(context(), "hc_post"), {hidden, residual, post, comb}, want);
    for (const Placement placement : kPlacements) {
      const Tensor got = poisoned(dtype, want.shape, {placement.offset});
      hc_post(context(), {upload(hidden, placement), upload(residual), upload(post), upload(comb)}, got);
      EXPECT_TRUE(nearly_same(got, want));
    }
  }
}

NARROWS_TEST_ON(HyperConnections, all_targets());

}  // namespace
}  // namespace narrows::test
