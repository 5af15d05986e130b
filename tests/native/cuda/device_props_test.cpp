// Which kernel family a GPU gets from a build.
#include "cuda/device_props.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace narrows::cuda {
namespace {

/// The family's name, or the refusal.
std::string choice(int compute_capability, const std::vector<int>& cubins, const std::vector<int>& ptx,
                   std::string_view family = "", std::string_view plans = "") {
  try {
    return std::string(
        family_name(choose_props({100, 163 * 1024, compute_capability}, {cubins, ptx}, family, plans).family));
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

TEST(DeviceProps, TheDefaultBuildServesEveryGpuSinceAmpere) {
  const std::vector<int> cubins = {80, 89, 90, 120};
  for (const int gpu : {80, 86, 87, 89, 100, 103, 110, 120, 121, 130})
    EXPECT_EQ(choice(gpu, cubins, {90}), "sm80") << gpu;
  EXPECT_EQ(choice(90, cubins, {90}), "sm90");
  EXPECT_EQ(choice(90, cubins, {90}, "sm80"), "sm80");
  EXPECT_EQ(choice(75, cubins, {90}),
            "narrows needs compute capability 8.0 or later, got a GPU of compute capability 7.5; use the CPU");
}

TEST(DeviceProps, ABuildForOneGpuNamesWhatItLacks) {
  EXPECT_EQ(choice(90, {}, {80}), "sm80");
  EXPECT_EQ(choice(86, {89}, {}),
            "this build of narrows has no kernels for a GPU of compute capability 8.6; build it with "
            "NARROWS_CUDA_ARCHITECTURES=86");
  EXPECT_EQ(choice(90, {80, 90}, {}, "sm80"),
            "this build of narrows has no sm80 kernels for a GPU of compute capability 9.0");
  EXPECT_EQ(choice(89, {89, 90}, {}, "sm90"),
            "this build of narrows has no sm90 kernels for a GPU of compute capability 8.9");
  EXPECT_EQ(choice(90, {90}, {}, "hopper"), "NARROWS_GPU_FAMILY must be sm80 or sm90, got 'hopper'");
}

TEST(DeviceProps, ACardsPlansTakeItsLimits) {
  const std::vector<int> hopper = {90};
  const DeviceProps props = choose_props({132, 227 * 1024, 90}, {hopper, hopper}, "", "l40s");
  EXPECT_EQ(props.sm_count, 142);
  EXPECT_EQ(props.shared_bytes, 99 * 1024);
  EXPECT_EQ(props.family, GpuFamily::kSm80);
  EXPECT_EQ(choice(80, {80}, {}, "", "h100"), "NARROWS_GPU_PLANS=h100 needs more shared memory than this GPU has");
  EXPECT_TRUE(choice(80, {80}, {}, "", "v100").starts_with("NARROWS_GPU_PLANS must be one of a100, "));
  EXPECT_EQ(choice(90, hopper, hopper, "sm90", "a100"),
            "NARROWS_GPU_PLANS is for the sm80 kernels, and NARROWS_GPU_FAMILY is sm90");
}

}  // namespace
}  // namespace narrows::cuda
