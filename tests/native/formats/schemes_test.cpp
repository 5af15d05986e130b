// The tables of schemes and weight formats, and the scale layouts that follow from a descriptor.
#include "formats/schemes.h"

#include <gtest/gtest.h>

#include "formats/scale_layout.h"
#include "formats/scale_types.h"
#include "formats/weight_layout.h"

namespace narrows {
namespace {

TEST(Schemes, EachRowStandsAtItsEnumeratorAndHasAFormat) {
  for (size_t index = 0; index < kSchemes.size(); ++index) {
    const SchemeDescriptor& row = kSchemes.at(index);
    EXPECT_EQ(static_cast<size_t>(row.scheme), index);
    EXPECT_EQ(parse_scheme(row.name), row.scheme);
    WeightLayout layout;
    layout.scheme = row.scheme;
    layout.scales = ScaleLayout::of(row.weight);
    layout.group_size = row.weight.groups.min_size;
    for (const bool is_general : {false, true}) {
      layout.is_general = is_general;
      EXPECT_TRUE(layout.format()) << row.name;
    }
  }
}

TEST(Schemes, NoTwoFormatsAreAlike) {
  for (size_t index = 0; index < kWeightFormats.size(); ++index) {
    EXPECT_EQ(find_format(kWeightFormats.at(index)), static_cast<WeightFormat>(index));
  }
}

TEST(Schemes, OnlyPerTensorScalesChangeSchemeWhenRepeated) {
  EXPECT_EQ(with_row_scales(Scheme::kFp8PerTensor), Scheme::kFp8PerChannel);
  EXPECT_EQ(with_row_scales(Scheme::kFp8Block), Scheme::kFp8Block);
  EXPECT_EQ(with_row_scales(Scheme::kW8A8Static), Scheme::kW8A8Static);
}

TEST(ScaleLayout, ShapesFollowTheBlock) {
  const auto shape = [](Granularity block) { return ScaleLayout::of({CodeType::kFp8, block}).shape(100, 2880); };
  EXPECT_EQ(shape(Granularity::tensor()), Shape());
  EXPECT_EQ(shape(Granularity::row()), Shape({100}));
  EXPECT_EQ(shape(Granularity::tile(128, 128)), Shape({1, 23}));
  EXPECT_EQ(shape(Granularity::tile(32, 32)), Shape({4, 90}));
  EXPECT_EQ(shape(Granularity::group(32)), Shape({100, 90}));
}

TEST(GroupSpec, AllowsThePowersOfTwoInItsRange) {
  constexpr GroupSpec kSixteen = {ScaleType::kE4M3, 16, 16};
  EXPECT_TRUE(kSixteen.allow(16));
  EXPECT_FALSE(kSixteen.allow(32));
  EXPECT_EQ(list_group_sizes(kSixteen), "16");
  const GroupSpec& w4a8 = describe(Scheme::kW4A8Dynamic).weight.groups;
  EXPECT_FALSE(w4a8.allow(96));
  EXPECT_EQ(list_group_sizes(w4a8), "32, 64, 128 or 256");
  EXPECT_FALSE(GroupSpec().allow(0));
}

TEST(ScaleTypes, HoldExactlyTheirOwnValues) {
  EXPECT_TRUE(holds_scale(ScaleType::kE8M0, 0x1p-127F));
  EXPECT_TRUE(holds_scale(ScaleType::kE8M0, 0x1p127F));
  EXPECT_FALSE(holds_scale(ScaleType::kE8M0, 3));
  EXPECT_FALSE(holds_scale(ScaleType::kE8M0, -2));
  EXPECT_FALSE(holds_scale(ScaleType::kE8M0, 0));
  EXPECT_TRUE(holds_scale(ScaleType::kE4M3, 448));
  EXPECT_FALSE(holds_scale(ScaleType::kE4M3, 17));
  EXPECT_TRUE(holds_scale(ScaleType::kInt8, -128));
  EXPECT_FALSE(holds_scale(ScaleType::kInt8, 128));
  EXPECT_FALSE(holds_scale(ScaleType::kFloat32, bits_float(kInfinityBits)));
}

}  // namespace
}  // namespace narrows
