// The Engram operators against their references on the host.
#include <cmath>
#include <cstring>

#include "support/forced.h"
#include "support/gpu/memory.h"
#include "support/residual.h"

namespace narrows::test {
namespace {

/// From `low` to `high` - 1.
Tensor random_integers(const Shape& shape, float low, float high) {
  const Tensor values = random_floats(DType::kFloat32, shape, low, high);
  Tensor integers = host_tensor(DType::kInt32, shape);
  for (int64_t i = 0; i < values.numel(); ++i) {
    static_cast<int32_t*>(integers.data)[i] = static_cast<int32_t>(floorf(static_cast<float*>(values.data)[i]));
  }
  return integers;
}

using Engram = TargetTest;

TEST_P(Engram, HashesWhateverTheTensorsHold) {
  for (const int heads : {1, 8, 50}) {
    const Tensor ids = random_integers({150}, -100, 1000);
    const Tensor starts = random_integers({4}, -50, 200);
    const Tensor multipliers = random_codes(DType::kInt64, {2, 4});
    // The last buckets pass 2^31, and a few sizes may be negative.
    const Tensor sizes =
        random_integers({2, 3, heads}, -1e6F / static_cast<float>(heads), 2e9F / static_cast<float>(heads));
    const Tensor history = random_integers({3, 3}, -100, 1000);
    const Tensor want = host_tensor(DType::kInt32, {150, 2, 3 * heads});
    engram_hash(Forced(context(), "engram_hash"), {ids, starts, multipliers, sizes, history, 2}, want);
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
      engram_lookup(Forced(context(), "engram_lookup"), ids,
                    {table, dtype == DType::kBFloat16 ? std::nullopt : std::optional(scales)}, want);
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

TEST_P(Engram, SortedLookupEqualsTheUnsorted) {
  if (!GetParam().device.is_cuda()) GTEST_SKIP();
  constexpr int kCount = 8195;
  const Tensor ids = upload(random_integers({kCount}, -2, 12));
  const Tensor scales = upload(random_codes(DType::kUInt8, {10, 1}));
  for (const DType dtype : {DType::kInt8, DType::kFloat8E4M3, DType::kBFloat16}) {
    const Tensor table = upload(random_codes(dtype, {10, 32}));
    const Tensor want = poisoned(DType::kBFloat16, {kCount, 32});
    const Tensor got = poisoned(want.dtype, want.shape);
    const EngramTable parts = {table, dtype == DType::kBFloat16 ? std::nullopt : std::optional(scales)};
    engram_lookup(context(), ids, parts, want);
    engram_lookup(Forced(context(), "engram_lookup", "cuda_sorted"), ids, parts, got);
    EXPECT_TRUE(same_bits(got, download(want)));
  }
}

TEST_P(Engram, Gates) {
  for (const ResidualShape& shape : kResidualShapes) {
    const auto [tokens, streams, width, dtype] = shape;
    const Tensor residual = random_floats(dtype, {tokens, streams, width});
    const Tensor key = random_floats(dtype, residual.shape);
    const Tensor value = random_floats(dtype, {tokens, width});
    const Tensor weight = random_floats(DType::kFloat32, {streams, width});
    const Tensor mask = host_tensor(DType::kUInt8, {tokens});
    for (int64_t token = 0; token < tokens; ++token) static_cast<uint8_t*>(mask.data)[token] = token % 3 != 1;
    const Tensor want = host_tensor(dtype, residual.shape);
    engram_gate(Forced(context(), "engram_gate"), {residual, key, value, weight, mask}, want);
    for (const Placement placement : kPlacements) {
      const Tensor got = poisoned(dtype, want.shape, {placement.offset});
      engram_gate(context(), {upload(residual), upload(key), upload(value, placement), upload(weight), upload(mask)},
                  got);
      EXPECT_TRUE(nearly_same(got, want));
    }
  }
}

NARROWS_TEST_ON(Engram, all_targets());

}  // namespace
}  // namespace narrows::test
