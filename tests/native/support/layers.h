// Random linear layers of every kind, and what the reference kernel makes of them.
#pragma once

#include <cstdint>
#include <string_view>

#include "support/harness.h"

namespace narrows::test {

struct WeightKind {
  std::string_view name;
  Scheme scheme;
  int64_t group_size = 0;
  /// Whether the group scales rule out the scheme's usual form.
  bool is_general = false;
  bool has_zero_points = false;

  [[nodiscard]] bool quantizes_input() const;
  /// Whether the GEMM reads plain rows of 8-bit codes, as unswapped tiles and cuBLASLt need.
  [[nodiscard]] bool has_plain_codes() const;
};

inline constexpr WeightKind kWeightKinds[] = {
    {"w8a8_dynamic", Scheme::kW8A8Dynamic},
    {"w8a8_static", Scheme::kW8A8Static},
    {"w4a8 per channel", Scheme::kW4A8Dynamic},
    {"w4a8 in integer groups of 32", Scheme::kW4A8Dynamic, 32},
    {"w4a8 in integer groups of 128", Scheme::kW4A8Dynamic, 128},
    {"w4a8 in float groups of 64", Scheme::kW4A8Dynamic, 64, true},
    {"w4a8 in float groups of 256", Scheme::kW4A8Dynamic, 256, true},
    {"fp8_per_tensor", Scheme::kFp8PerTensor},
    {"fp8_per_channel", Scheme::kFp8PerChannel},
    {"fp8_block", Scheme::kFp8Block},
    {"w4a16 per channel", Scheme::kW4A16},
    {"w4a16 in groups of 32 with zero points", Scheme::kW4A16, 32, false, true},
    {"w4a16 in groups of 256", Scheme::kW4A16, 256},
    {"w8a16 in groups of 64 with zero points", Scheme::kW8A16, 64, false, true},
    {"nvfp4", Scheme::kNvFp4, 16},
    {"mxfp4_fp8", Scheme::kMxFp4Fp8, 32},
    {"fp8_block32", Scheme::kFp8Block32, 32},
    {"fp8_block32 with scales far apart", Scheme::kFp8Block32, 32, true},
    {"mxfp4", Scheme::kMxFp4, 32},
    {"w4a16 in groups of 128 with zero points", Scheme::kW4A16, 128, false, true},
};

/// On the host. `k` is rounded up to a whole number of groups.
WeightParts random_parts(const WeightKind& kind, int64_t n, int64_t k);

/// The share of the largest result by which a kernel may differ from the reference. Integer sums are exact, float sums
/// round in another order, and Hopper's FP8 tensor cores keep fewer bits.
float allowed_share(bool float_sums, bool fp8, Device device);
float allowed_share(const QuantizedWeight& weight);

class LayerTest : public TargetTest {
 protected:
  struct Layer {
    LinearArguments arguments;  // On the target, without an output.
    Tensor want;
    float share;

    /// Runs `linear` into fresh, poisoned memory.
    [[nodiscard]] Tensor run(DType out_dtype, const Context& with = context()) const;
    [[nodiscard]] testing::AssertionResult is_right(DType out_dtype) const;
  };

  static Layer random_layer(const WeightKind& kind, const Shape& mnk, DType dtype, Placement placement = {});
};

}  // namespace narrows::test
