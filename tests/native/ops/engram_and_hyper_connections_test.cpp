// The kernels of Engram and of the hyper-connections, against their scalar references on the host.
#include <cstring>
#include "kernels/residual/checks.h"
#include "ops/engram/kernels.h"
#include "ops/engram/reference.h"
#include "ops/hyper_connections/reference.h"
#include "support/gpu/memory.h"
#include "support/harness.h"

namespace narrows::test {
namespace {

constexpr ResidualShape kShapes[] = {{1, 4, 8, DType::kBFloat16},    {17, 4, 136, DType::kFloat16},
                                     {275, 4, 40, DType::kBFloat16}, {3, 4, 1032, DType::kFloat32},
                                     {14, 1, 264, DType::kFloat32},  {5, 7, 24, DType::kBFloat16}};

template <class Element>
Element* data(const Tensor& tensor) {
  return static_cast<Element*>(tensor.data);
}

template <class Body>
void run(int64_t count, const Body& body) {
  for (int64_t index = 0; index < count; ++index) body(index);
}

/// From `low` to `high` - 1.
Tensor random_integers(const Shape& shape, float low, float high) {
  const Tensor values = random_floats(DType::kFloat32, shape, low, high);
  Tensor integers = host_tensor(DType::kInt32, shape);
  run(values.numel(),
      [&](int64_t i) { data<int32_t>(integers)[i] = static_cast<int32_t>(floorf(data<float>(values)[i])); });
  return integers;
}

/// The two may be rounded to neighbouring values of their type.
testing::AssertionResult nearly_same(const Tensor& got, const Tensor& want) {
  const Tensor wide = DeviceCall({}, {}).contiguous(want, DType::kFloat32);
  return close_to(got, wide, want.dtype == DType::kFloat32 ? 2e-3F : 1e-2F);
}

using Engram = TargetTest;

TEST_P(Engram, HashesWhateverTheTensorsHold) {
  for (const int heads : {1, 8, 50}) {
    const Tensor ids = random_integers({150}, -100, 1000);
    const Tensor starts = random_integers({4}, -50, 200);
    const Tensor multipliers = random_codes(DType::kInt64, {2, 4});
    const Tensor sizes = random_codes(DType::kInt32, {2, 3, heads});
    const Tensor history = random_integers({3, 3}, -100, 1000);
    const Tensor want = host_tensor(DType::kInt32, {150, 2, 3 * heads});
    run(150, ReferenceHash{{{150, 3, data<int32_t>(starts)},
                            {ids.data, false},
                            {history.data, false},
                            data<int64_t>(multipliers),
                            data<int32_t>(sizes),
                            2,
                            2,
                            4,
                            heads,
                            data<int32_t>(want)}});
    const Tensor got = poisoned(want.dtype, want.shape);
    engram_hash(context(), {upload(ids), upload(starts), upload(multipliers), upload(sizes), upload(history), 2}, got);
    EXPECT_TRUE(same_bits(got, want));
  }
}

/// A copy of a contiguous tensor on the host, which a GPU reads in place.
Tensor pinned(const Tensor& host) {
  Tensor copy = host;
  if constexpr (kBuiltWithCuda) {
    const int64_t bytes = host.numel() * size_of(host.dtype);
    copy.owner = allocate_pinned(bytes);
    copy.data = std::memcpy(copy.owner.get(), host.data, bytes);
  }
  return copy;
}

TEST_P(Engram, LooksUpRowsInsideAndOutsideTheTable) {
  const bool on_gpu = GetParam().device.is_cuda();
  for (const DType dtype : {DType::kInt8, DType::kFloat8E4M3, DType::kBFloat16}) {
    const Tensor table = random_codes(dtype, {10, 96});
    const Tensor scales = random_codes(dtype == DType::kInt8 ? DType::kFloat32 : DType::kUInt8, {10, 3});
    // So many ids that a GPU's threads take several each.
    for (const int64_t count : {201, on_gpu ? 12001 : 1}) {
      const Tensor ids = random_integers({count}, -2, 12);
      const Tensor want = host_tensor(DType::kBFloat16, {count, 96});
      run(want.numel(), ReferenceLookup{{{ids.data, false},
                                         count,
                                         count,
                                         0,
                                         {table.data, dtype, 96, 1},
                                         {scales.data, scales.dtype, 3, 1},
                                         10,
                                         96,
                                         data<uint16_t>(want)}});
      const auto check = [&](EngramTable parts) {
        if (dtype == DType::kBFloat16) parts.scales.reset();
        const Tensor got = poisoned(want.dtype, want.shape);
        engram_lookup(context(), upload(ids), parts, got);
        EXPECT_TRUE(same_bits(got, want));
      };
      for (const Placement placement : kPlacements) check({upload(table, placement), upload(scales, placement)});
      if (on_gpu) check({pinned(table), pinned(scales)});
    }
  }
}

TEST_P(Engram, OrdersManyIdsForATableOnTheHost) {
  if (!GetParam().device.is_cuda()) GTEST_SKIP();
  constexpr int kCount = 8195;
  const Tensor ids = upload(random_integers({kCount}, -2, 12));
  const Tensor scales = upload(random_codes(DType::kUInt8, {10, 1}));
  for (const DType dtype : {DType::kInt8, DType::kFloat8E4M3, DType::kBFloat16}) {
    const Tensor table = upload(random_codes(dtype, {10, 32}));
    const Tensor want = poisoned(DType::kBFloat16, {kCount, 32});
    const Tensor got = poisoned(want.dtype, want.shape);
    engram_lookup(context(), ids, {table, dtype == DType::kBFloat16 ? std::nullopt : std::optional(scales)}, want);
    if constexpr (kBuiltWithCuda) {
      engram_lookup_cuda(DeviceCall(context(), ids.device), {.ids = {ids.data, false},
                                                             .count = kCount,
                                                             .run = kCount,
                                                             .run_stride = 0,
                                                             .table = {table.data, dtype, 32, 1},
                                                             .scales = {scales.data, scales.dtype, 1, 1},
                                                             .rows = 10,
                                                             .width = 32,
                                                             .out = data<uint16_t>(got),
                                                             .on_host = true});
    }
    EXPECT_TRUE(same_bits(got, download(want)));
  }
}

TEST_P(Engram, Gates) {
  for (const ResidualShape& shape : kShapes) {
    const auto [tokens, streams, width, dtype] = shape;
    const Tensor residual = random_floats(dtype, {tokens, streams, width});
    const Tensor key = random_floats(dtype, residual.shape);
    const Tensor value = random_floats(dtype, {tokens, width});
    const Tensor weight = random_floats(DType::kFloat32, {streams, width});
    const Tensor mask = host_tensor(DType::kUInt8, {tokens});
    run(tokens, [&](int64_t token) { data<uint8_t>(mask)[token] = token % 3 != 1; });
    const Tensor want = host_tensor(dtype, residual.shape);
    run(tokens * streams, ReferenceGate{{shape, residual_view(residual), residual_view(key), residual_view(value),
                                         residual_view(weight), data<uint8_t>(mask), 1e-20F, residual_view(want)}});
    for (const Placement placement : kPlacements) {
      const Tensor got = poisoned(dtype, want.shape, {placement.offset});
      engram_gate(context(), {upload(residual), upload(key), upload(value, placement), upload(weight), upload(mask)},
                  got);
      EXPECT_TRUE(nearly_same(got, want));
    }
  }
}

class HyperConnections : public TargetTest {
 protected:
  static void check_pre(const ResidualShape& shape, bool shifted, Placement placement) {
    const auto [tokens, streams, width, dtype] = shape;
    const int mixes = count_mixes(streams);
    const Tensor residual = random_floats(dtype, {tokens, streams, width});
    const Tensor weight = random_floats(DType::kFloat32, {mixes, streams * width}, -0.05F, 0.05F);
    const Tensor scale = random_floats(DType::kFloat32, {3});
    const Tensor bias = random_floats(DType::kFloat32, {mixes});
    const Tensor pre_mix = random_floats(DType::kFloat32, {tokens, streams});
    const HyperMix want{host_tensor(dtype, {tokens, width}), host_tensor(DType::kFloat32, pre_mix.shape),
                        host_tensor(DType::kFloat32, pre_mix.shape),
                        host_tensor(DType::kFloat32, {tokens, streams, streams})};
    const HcPreParams params{shape,
                             residual_view(residual),
                             residual_view(weight),
                             data<float>(scale),
                             data<float>(bias),
                             shifted ? data<float>(pre_mix) : nullptr,
                             20,
                             1e-6F,
                             1e-6F,
                             residual_view(want.hidden),
                             data<float>(want.pre),
                             data<float>(want.post),
                             data<float>(want.comb)};
    std::vector<float> acc(tokens * (mixes + 1));
    run(tokens * (mixes + 1), ReferenceGemm{params, acc.data()});
    run(tokens, ReferenceCoefficients{params, acc.data()});
    run(tokens * width, ReferenceCollapse{params});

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
  for (const ResidualShape& shape : kShapes) {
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
  for (const ResidualShape& shape : kShapes) {
    const auto [tokens, streams, width, dtype] = shape;
    const Tensor hidden = random_floats(dtype, {tokens, width});
    const Tensor residual = random_floats(dtype, {tokens, streams, width});
    const Tensor post = random_floats(DType::kFloat32, {tokens, streams});
    const Tensor comb = random_floats(DType::kFloat32, {tokens, streams, streams});
    const Tensor want = host_tensor(dtype, residual.shape);
    run(want.numel(), ReferencePost{{shape, residual_view(hidden), residual_view(residual), data<float>(post),
                                     data<float>(comb), residual_view(want)}});
    for (const Placement placement : kPlacements) {
      const Tensor got = poisoned(dtype, want.shape, {placement.offset});
      hc_post(context(), {upload(hidden, placement), upload(residual), upload(post), upload(comb)}, got);
      EXPECT_TRUE(nearly_same(got, want));
    }
  }
}

NARROWS_TEST_ON(Engram, all_targets());
NARROWS_TEST_ON(HyperConnections, all_targets());

}  // namespace
}  // namespace narrows::test
