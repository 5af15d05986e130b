// Every code of each float format, and the rounding between each pair of neighbours.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "formats/scales.h"

namespace narrows {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// The value of a sign-less code in a format with subnormals.
float by_fields(int code, int fraction_bits, int bias) {
  const int exponent = code >> fraction_bits;
  const int significand = code % (1 << fraction_bits) + (exponent == 0 ? 0 : 1 << fraction_bits);
  return std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - fraction_bits);
}

struct Format {
  int fraction_bits;
  int bias;
  int largest_code;
  int sign;
};

template <class Decode, class Encode>
void expect_nearest_even(const Format& format, Decode decode, Encode encode) {
  for (int code = 0; code <= format.largest_code; ++code) {
    const float value = by_fields(code, format.fraction_bits, format.bias);
    ASSERT_EQ(float_bits(decode(code)), float_bits(value)) << code;
    ASSERT_EQ(float_bits(decode(code | format.sign)), float_bits(-value)) << code;
    ASSERT_EQ(encode(value), code);
    if (code == format.largest_code) break;
    const float tie = value + (by_fields(code + 1, format.fraction_bits, format.bias) - value) / 2;
    ASSERT_EQ(encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(encode(tie), code + code % 2);
    ASSERT_EQ(encode(-tie), (code + code % 2) | format.sign);
    ASSERT_EQ(encode(std::nextafter(tie, kInfinity)), code + 1);
  }
}

TEST(Formats, Float16) {
  expect_nearest_even({10, 15, 0x7BFF, 0x8000}, decode_float16, encode_float16);
  EXPECT_EQ(encode_float16(65519), 0x7BFF);
  EXPECT_EQ(decode_float16(encode_float16(-65520)), -kInfinity);
  EXPECT_TRUE(std::isnan(decode_float16(encode_float16(bits_float(kInfinityBits + 1)))));
}

TEST(Formats, BFloat16) {
  expect_nearest_even({7, 127, 0x7F7F, 0x8000}, decode_bfloat16, encode_bfloat16);
  EXPECT_EQ(decode_bfloat16(encode_bfloat16(std::numeric_limits<float>::max())), kInfinity);
  EXPECT_TRUE(std::isnan(decode_bfloat16(encode_bfloat16(bits_float(kInfinityBits + 1)))));
}

TEST(Formats, E4M3) {
  expect_nearest_even({3, 7, 0x7E, 0x80}, decode_e4m3, encode_e4m3);
  EXPECT_EQ(encode_e4m3(-kInfinity), 0xFE);
  EXPECT_EQ(encode_e4m3(-std::nanf("")), 0x7F);
  EXPECT_TRUE(std::isnan(decode_e4m3(0x7F)) && std::isnan(decode_e4m3(0xFF)));
}

TEST(Formats, E2M1) {
  expect_nearest_even({1, 1, 7, 8}, decode_e2m1, encode_e2m1);
  EXPECT_EQ(encode_e2m1(-100), 15);
}

TEST(Formats, E8M0) {
  for (int code = 0; code < 255; ++code) {
    EXPECT_EQ(decode_e8m0(code), std::ldexp(1.0F, code - 127));
    uint8_t stored = 0;
    store_scale(&stored, DType::kUInt8, 0, decode_e8m0(code));
    EXPECT_EQ(stored, code);
  }
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

TEST(Formats, HiFloat8HasItsKnownValues) {
  for (const auto& [code, value] : {std::pair{0x08, 1.0F},
                                    {0x18, 0.5F},
                                    {0x2F, 15},
                                    {0x40, 16},
                                    {0x6E, 32768},
                                    {0x7E, 0x1p-15F},
                                    {0x01, 0x1p-22F},
                                    {0x00, 0},
                                    {0xEF, -kInfinity}}) {
    EXPECT_EQ(decode_hifloat8(code), value);
  }
  EXPECT_TRUE(std::isnan(decode_hifloat8(0x80)));
  EXPECT_EQ(encode_hifloat8(-0.0F), 0);
  EXPECT_EQ(encode_hifloat8(kInfinity), 0x6E);
}

TEST(Formats, HiFloat8RoundsTiesAwayFromZero) {
  std::vector<uint8_t> codes;
  for (uint8_t code = 0; code < 128; ++code) {
    if (code != kHiFloat8Infinity) codes.push_back(code);
  }
  std::ranges::sort(codes, {}, decode_hifloat8);
  for (size_t step = 1; step < codes.size(); ++step) {
    const float tie = (decode_hifloat8(codes[step - 1]) + decode_hifloat8(codes[step])) / 2;
    EXPECT_EQ(encode_hifloat8(std::nextafter(tie, 0.0F)), codes[step - 1]);
    EXPECT_EQ(encode_hifloat8(tie), codes[step]);
    EXPECT_EQ(encode_hifloat8(-tie), codes[step] | 0x80);
    EXPECT_EQ(encode_hifloat8(decode_hifloat8(codes[step])), codes[step]);
  }
}

TEST(Formats, IntegersRoundToEvenAndSaturate) {
  for (const CodeType type : {CodeType::kInt8, CodeType::kInt4}) {
    const float limit = code_limit(type);
    for (int quarters = -600; quarters <= 600; ++quarters) {
      const float value = static_cast<float>(quarters) / 4;
      EXPECT_EQ(decode(type, encode(type, value, -limit - 1)), std::clamp(std::nearbyint(value), -limit - 1, limit));
    }
    EXPECT_EQ(encode(type, std::nanf(""), -limit), 0);
  }
}

}  // namespace
}  // namespace narrows
