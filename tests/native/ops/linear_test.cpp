// linear and scaled_mm against the reference kernel.
#include "core/check.h"
#include "core/portable.h"
#include "core/views.h"
#include "formats/floats.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

/// M, N and K on both sides of the edges of register tiles, panels, groups and cache blocks.
const Shape kSizes[] = {{1, 1, 1},     {1, 67, 259}, {2, 16, 64},   {3, 33, 31},   {4, 48, 130}, {5, 130, 96},
                        {7, 17, 4200}, {13, 40, 65}, {17, 129, 33}, {70, 24, 257}, {270, 8, 16}};

class Linear : public LayerTest {
 protected:
  static void check_scaled_mm(DType dtype, bool blocks, const Shape& mnk, int variant) {
    const int64_t m = mnk[0];
    const int64_t n = mnk[1];
    const int64_t depth = ceil_div(mnk[2], 128);
    const auto scale = [&](const Shape& plain, const Shape& in_blocks, bool one) {
      const Shape shape = one ? Shape() : plain;
      return random_floats(DType::kFloat32, blocks ? in_blocks : shape, 0.002F, 0.01F);
    };
    const ScaledMmArguments host{random_codes(dtype, {m, mnk[2]}),
                                 random_codes(dtype, {n, mnk[2]}),
                                 scale({m}, {m, depth}, variant % 4 == 1),
                                 scale({n}, {ceil_div(n, 128), depth}, variant % 4 == 2),
                                 std::nullopt,
                                 host_tensor(DType::kFloat32, {m, n})};
    scaled_mm({nullptr, nullptr, {}, GemmBackend::kReference}, host);
    const bool fp8 = dtype == DType::kFloat8E4M3;
    for (const Placement placement : kPlacements) {
      const Tensor out = poisoned(kFloatTypes[variant++ % 3], {m, n}, {placement.offset});
      scaled_mm(context(), {upload(host.a, placement), upload(host.b, placement), upload(host.a_scale, placement),
                            upload(host.b_scale, placement), std::nullopt, out});
      EXPECT_TRUE(close_to(out, host.out, allowed_share(fp8, fp8, out.device)))
          << dtype << (blocks ? " in blocks " : " ") << mnk << " at offset " << placement.offset;
    }
  }
};

TEST_P(Linear, MatchesTheReference) {
  int variant = 0;
  for (const WeightKind& kind : kWeightKinds) {
    for (const Shape& size : kSizes) {
      ++variant;
      const Layer layer = random_layer(kind, size, kFloatTypes[variant % 3], kPlacements[variant / 3 % 3]);
      for (const DType out_dtype : kFloatTypes) EXPECT_TRUE(layer.is_right(out_dtype)) << kind.name << ' ' << size;
    }
  }
}

TEST_P(Linear, QuantizesEachFloatTypeWithAStaticScale) {
  for (const DType dtype : kFloatTypes) {
    EXPECT_TRUE(random_layer({"w8a8_static", Scheme::kW8A8Static}, {3, 24, 264}, dtype).is_right(dtype)) << dtype;
  }
}

TEST_P(Linear, ScaledMmMatchesTheReference) {
  int variant = 0;
  for (const Shape& size : kSizes) {
    check_scaled_mm(DType::kInt8, false, size, ++variant);
    check_scaled_mm(DType::kFloat8E4M3, false, size, variant);
    check_scaled_mm(DType::kFloat8E4M3, true, size, variant);
  }
}

template <class Value>
Tensor filled(const Value& value, DType dtype, int64_t rows, int64_t columns) {
  return download(repeat(repeat(Tensor::contiguous(&value, dtype, {}), 0, columns), 0, rows));
}

TEST_P(Linear, ExtremeCodesSumExactly) {
  constexpr int64_t kDepth = 131071;
  const float one = 1;
  const Tensor scale = upload(Tensor::contiguous(&one, DType::kFloat32, {}));
  for (const int64_t m : {1, 6}) {
    for (const auto& [a, b] : {std::pair<int8_t, int8_t>{127, 127}, {127, -128}, {-128, 127}, {-128, -128}}) {
      const Tensor out = poisoned(DType::kFloat32, {m, 3});
      scaled_mm(context(), {upload(filled(a, DType::kInt8, m, kDepth)), upload(filled(b, DType::kInt8, 3, kDepth)),
                            scale, scale, std::nullopt, out});
      EXPECT_TRUE(same_bits(out, filled(static_cast<float>(a * b * kDepth), DType::kFloat32, m, 3)));
    }
  }
}

TEST_P(Linear, ExtremeFloatGroupsAreRoundedOnceEach) {
  constexpr int64_t kDepth = 130816;
  WeightParts parts;
  parts.scheme = Scheme::kW4A8Dynamic;
  parts.values = upload(filled(int8_t{7}, DType::kInt8, 1, kDepth));
  parts.scale = upload(reshape(filled(1.0F, DType::kFloat32, 1, 1), {1}));
  parts.group_scale = upload(filled(19.0F, DType::kFloat32, 1, kDepth / 128));
  const Tensor out = poisoned(DType::kFloat32, {1, 1});
  linear(context(),
         {upload(filled(127.0F, DType::kFloat32, 1, kDepth)), pack_weight(context(), parts), std::nullopt, out});
  const Tensor got = download(out);
  EXPECT_NEAR(*static_cast<const float*>(got.data) / (127.0 * 7 * 19 * kDepth), 1, 1e-5);
}

TEST_P(Linear, ResultDoesNotDependOnTheThreadCount) {
  for (const WeightKind& kind : kWeightKinds) {
    for (const int64_t m : {1, 19}) {
      const Layer layer = random_layer(kind, {m, 200, 520}, DType::kFloat32);
      const Tensor alone = layer.run(DType::kFloat32, {nullptr, nullptr, {}, GemmBackend::kNative});
      for (const int threads : {2, 7}) {
        const std::unique_ptr<Executor> pool = make_thread_pool(threads);
        const Context threaded{pool.get(), nullptr, {}, GemmBackend::kNative};
        EXPECT_TRUE(same_bits(layer.run(DType::kFloat32, threaded), alone)) << kind.name << ", M = " << m;
      }
    }
  }
}

TEST_P(Linear, RefusesABadOutputBeforeWritingIt) {
  LinearArguments call = random_layer(kWeightKinds[0], {2, 4, 8}, DType::kFloat32).arguments;
  const auto run = [&] { linear(context(), call); };
  call.out = poisoned(DType::kFloat32, {2, 5});
  EXPECT_TRUE(refuses("linear: out must have shape [2, 4], got [2, 5]", run));
  call.out = narrow(call.out, 1, 0, 4);
  EXPECT_TRUE(refuses("linear: out must be contiguous, got strides [5, 1] for shape [2, 4]", run));
  EXPECT_TRUE(same_bits(call.out, poisoned(DType::kFloat32, {2, 4})));
}

NARROWS_TEST_ON(Linear, all_targets());

}  // namespace
}  // namespace narrows::test
