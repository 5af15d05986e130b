// Runs a test once for each CPU instruction set, and once on the GPU if there is one.
//
// A test's name ends in its target, so --gtest_filter='*cuda' picks the GPU cases. Every tensor is an allocation of
// its own, of exactly its size, so that AddressSanitizer and compute-sanitizer see an overrun of a single byte.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/dispatch.h"
#include "narrows/narrows.h"

namespace narrows::test {

struct Target {
  Device device;
  cpu::Isa isa = cpu::Isa::kPortable;
};

std::ostream& operator<<(std::ostream& stream, const Target& target);
std::vector<Target> all_targets();
std::vector<Target> cpu_targets();
/// Empty without a GPU that this build covers.
std::vector<Target> gpu_targets();
/// The same, for tests of one family's kernels.
std::vector<Target> sm80_targets();
std::vector<Target> sm90_targets();

inline constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

/// Where a matrix lies in its allocation, in elements. The allocation ends with the last row.
struct Placement {
  int64_t offset = 0;
  int64_t row_gap = 0;
};

inline constexpr Placement kPlacements[] = {{}, {16, 16}, {1, 3}};

class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static const Context& context();
  /// On the target, with every byte 0xFF, which is a NaN in each float type.
  [[nodiscard]] static Tensor poisoned(DType dtype, const Shape& shape, Placement placement = {});
  [[nodiscard]] static Tensor upload(const Tensor& host, Placement placement = {});
  [[nodiscard]] static WeightParts upload(WeightParts host);
};

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define NARROWS_TEST_ON(Suite, targets) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(targets), testing::PrintToStringParamName())

/// These make contiguous tensors on the host. Random values are the same in every run of a test.
Tensor host_tensor(DType dtype, const Shape& shape);
Tensor download(const Tensor& tensor);
Tensor random_floats(DType dtype, const Shape& shape, float low = -1, float high = 1);
/// Any bit pattern but the NaNs of E4M3.
Tensor random_codes(DType dtype, const Shape& shape);

/// Equal types, shapes and bits, except that any NaN of a wide float type equals any other.
testing::AssertionResult same_bits(const Tensor& got, const Tensor& want);
/// Each element is within `share` of the largest magnitude in the float32 `want`, before it is rounded to its type.
testing::AssertionResult close_to(const Tensor& got, const Tensor& want, float share);
/// `call` throws std::invalid_argument with exactly this message.
testing::AssertionResult refuses(std::string_view message, const std::function<void()>& call);

}  // namespace narrows::test
