// Packed layouts, and the functions that make, cut and join weights.
#include <algorithm>

#include "core/views.h"
#include "formats/weight_layout.h"
#include "support/layers.h"

namespace narrows::test {
namespace {

/// Counts how often each half of a byte is addressed, where an 8-bit code takes both halves.
std::vector<int> count_uses(const PackedMatrix& matrix, int64_t rows, int64_t columns) {
  std::vector<int> uses(rows * matrix.row_bytes * 2);
  for (int64_t index = 0; index < rows * columns; ++index) {
    const int64_t n = index / columns;
    const int64_t k = index % columns;
    const int64_t offset = matrix.code_offset(n, k);
    if (matrix.layout != CodeLayout::kF16Fragments) {
      EXPECT_EQ(offset, matrix.code_offset(n, k / 4 * 4) + k % 4);
    }
    for (const int half : {0, 1}) {
      if (matrix.type != CodeType::kInt4 || k / matrix.nibble_distance() % 2 == half) ++uses.at(offset * 2 + half);
    }
  }
  return uses;
}

TEST(PackedLayout, GivesEachCodeAndGroupScaleAPlaceOfItsOwn) {
  constexpr int64_t kRows = 256;
  constexpr int64_t kColumns = 384;
  for (const auto& [type, layout] : {std::pair{CodeType::kInt8, CodeLayout::kRows},
                                     {CodeType::kInt8, CodeLayout::kPanels},
                                     {CodeType::kInt4, CodeLayout::kPanels},
                                     {CodeType::kInt4, CodeLayout::kFragments},
                                     {CodeType::kInt4, CodeLayout::kF16Fragments},
                                     {CodeType::kInt8, CodeLayout::kF16Fragments}}) {
    const PackedMatrix matrix{.type = type,
                              .layout = layout,
                              .row_bytes = kColumns / codes_per_byte(type),
                              .has_zero_points = true,
                              .group_scale_type = ScaleType::kInt8,
                              .group_size = 64,
                              .groups = 6};
    const std::vector<int> uses = count_uses(matrix, kRows, kColumns);
    EXPECT_EQ(std::count(uses.begin(), uses.end(), 1), std::ssize(uses));
    std::vector<int> group_uses(kRows * 6 * 2);
    for (int64_t index = 0; index < kRows * 6; ++index) {
      const auto [scale, zero_point] = matrix.group_offsets(index / 6, index % 6);
      ++group_uses.at(scale);
      ++group_uses.at(zero_point);
    }
    EXPECT_EQ(std::count(group_uses.begin(), group_uses.end(), 1), std::ssize(group_uses));
  }
}

class Weight : public TargetTest {
 protected:
  static Tensor real_values(const QuantizedWeight& weight) {
    Tensor out = poisoned(DType::kFloat32, weight.shape());
    dequantize_weight(context(), weight, out);
    return out;
  }

  static void expect_same_parts(const WeightParts& got, const WeightParts& want) {
    EXPECT_TRUE(same_bits(got.values, want.values));
    EXPECT_TRUE(same_bits(got.scale, want.scale));
    const Tensor absent = host_tensor(DType::kUInt8, {0});
    for (const auto part : {&WeightParts::group_scale, &WeightParts::input_scale, &WeightParts::input_zero_point,
                            &WeightParts::zero_point}) {
      EXPECT_TRUE(same_bits((got.*part).value_or(absent), (want.*part).value_or(absent)));
    }
  }
};

TEST_P(Weight, PackingChangesNoValue) {
  for (const WeightKind& kind : kWeightKinds) {
    SCOPED_TRACE(kind.name);
    for (const Shape& shape : {Shape{1, 1}, {17, 65}, {130, 300}}) {
      const WeightParts parts = random_parts(kind, shape[0], shape[1]);
      expect_same_parts(unpack_weight(context(), pack_weight(context(), upload(parts))), parts);
    }
  }
}

TEST_P(Weight, QuantizingAgreesWithThePortableKernels) {
  const Tensor w = random_floats(DType::kBFloat16, {2, 19, 256});
  for (const WeightKind& kind : kWeightKinds) {
    if (kind.scheme == Scheme::kW8A8Static) continue;
    SCOPED_TRACE(kind.name);
    const auto group_size = kind.group_size == 0 ? std::nullopt : std::optional(kind.group_size);
    cpu::set_current_isa(cpu::Isa::kPortable);
    const WeightParts want = unpack_weight({}, quantize_weight({}, w, kind.scheme, group_size));
    cpu::set_current_isa(GetParam().isa);
    expect_same_parts(unpack_weight(context(), quantize_weight(context(), upload(w), kind.scheme, group_size)), want);
  }
}

TEST_P(Weight, ShardsKeepEveryValueAndMultiplyLikeTheReference) {
  for (const WeightKind& kind : kWeightKinds) {
    SCOPED_TRACE(kind.name);
    const QuantizedWeight weight = pack_weight(context(), upload(random_parts(kind, 144, 768)));
    const QuantizedWeight rows = shard_weight(context(), weight, {ShardMode::kColumn, 2, 3, {}});
    const QuantizedWeight shard = shard_weight(context(), rows, {ShardMode::kRow, 5, 32, {}});
    EXPECT_TRUE(same_bits(real_values(shard), narrow(narrow(real_values(weight), 0, 96, 48), 1, 120, 24)));

    const Tensor x = upload(random_floats(DType::kFloat32, {3, 24}));
    const Tensor got = poisoned(DType::kFloat32, {3, 48});
    const Tensor want = poisoned(DType::kFloat32, {3, 48});
    linear(context(), {x, shard, std::nullopt, got});
    linear({nullptr, nullptr, {}, GemmBackend::kReference}, {x, shard, std::nullopt, want});
    EXPECT_TRUE(close_to(got, download(want), allowed_share(shard)));
  }
}

TEST_P(Weight, JoiningKeepsEveryValue) {
  for (const WeightKind& kind : kWeightKinds) {
    SCOPED_TRACE(kind.name);
    const QuantizedWeight weight = pack_weight(context(), upload(random_parts(kind, 256, 70)));
    const QuantizedWeight halves[] = {shard_weight(context(), weight, {ShardMode::kColumn, 0, 2, {}}),
                                      shard_weight(context(), weight, {ShardMode::kColumn, 1, 2, {}})};
    const Tensor want = real_values(weight);
    EXPECT_TRUE(same_bits(real_values(concat_weights(context(), halves)), want));
    EXPECT_TRUE(same_bits(real_values(stack_weights(context(), halves)), reshape(want, {2, 128, want.shape[1]})));
  }
}

TEST_P(Weight, RefusesPartsThatDoNotBelongTogether) {
  const QuantizedWeight weights[] = {pack_weight(context(), upload(random_parts(kWeightKinds[0], 4, 64))),
                                     pack_weight(context(), upload(random_parts(kWeightKinds[0], 40, 64)))};
  EXPECT_TRUE(refuses("stack_weights: expert 1 differs from expert 0 in its shape, scheme, group size or zero points",
                      [&] { stack_weights(context(), weights); }));
  EXPECT_TRUE(refuses("QuantizedWeight: storage does not belong to this descriptor",
                      [&] { return QuantizedWeight(weights[0].storage(), weights[1].descriptor()); }));
  Tensor moved = weights[0].storage();
  moved.device.type = moved.device.is_cuda() ? DeviceType::kCpu : DeviceType::kCuda;
  EXPECT_TRUE(refuses(
      "QuantizedWeight: storage was packed by another release or for another device; store and move the unpacked form "
      "instead",
      [&] { return QuantizedWeight(moved, weights[0].descriptor()); }));
}

NARROWS_TEST_ON(Weight, all_targets());

}  // namespace
}  // namespace narrows::test
