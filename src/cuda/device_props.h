// What plans know of a GPU, and which GPUs a build has code for. Plain data, so it needs no CUDA to test.
#pragma once

#include <array>
#include <span>
#include <string_view>

namespace narrows::cuda {

/// The kernels for the operators that need tensor cores.
enum class GpuFamily {
  kSm80,  // mma.sync, ldmatrix and cp.async: every GPU since Ampere.
  kSm90,  // WGMMA, TMA and clusters: Hopper only.
};

struct DeviceProps {
  int sm_count = 0;
  /// The most shared memory that one block can have, static arrays included.
  int shared_bytes = 0;
  /// 90 for Hopper.
  int compute_capability = 0;
  GpuFamily family = GpuFamily::kSm90;
  /// Whether the `sm80` family's code for this GPU multiplies FP8 without widening it.
  bool has_fp8_mma_sync = false;

  /// The system takes this much shared memory for each resident block.
  static constexpr int kReservedBytes = 1024;
  [[nodiscard]] constexpr int sm_shared_bytes() const { return shared_bytes + kReservedBytes; }
  /// The most that each of `blocks` blocks on one SM can have.
  [[nodiscard]] constexpr int shared_bytes_for(int blocks) const { return sm_shared_bytes() / blocks - kReservedBytes; }
};

struct NamedGpu {
  std::string_view name;
  DeviceProps props;
};

/// One card of each architecture, for NARROWS_GPU_PLANS and for the tests of plans.
inline constexpr std::array kNamedGpus = {
    NamedGpu{"a100", {108, 163 * 1024, 80, GpuFamily::kSm80}},
    NamedGpu{"rtx3090", {82, 99 * 1024, 86, GpuFamily::kSm80}},
    NamedGpu{"l40s", {142, 99 * 1024, 89, GpuFamily::kSm80, true}},
    NamedGpu{"h100", {132, 227 * 1024, 90, GpuFamily::kSm80}},
    NamedGpu{"b200", {148, 227 * 1024, 100, GpuFamily::kSm80}},
    NamedGpu{"rtx5090", {170, 99 * 1024, 120, GpuFamily::kSm80, true}},
};

/// The compute capabilities that a build has machine code for, and those that it has PTX for.
struct BuiltCode {
  std::span<const int> cubins;
  std::span<const int> ptx;

  /// Whether a GPU of this compute capability can run the family's kernels.
  [[nodiscard]] bool runs(GpuFamily family, int compute_capability) const;
};

BuiltCode built_code();

/// `real` with the family that it will use, and with the limits of the named card if `plans` is not empty. `family` is
/// "sm80", "sm90", or empty for the fastest. Throws std::runtime_error if the GPU cannot do that with `code`.
DeviceProps choose_props(DeviceProps real, const BuiltCode& code, std::string_view family, std::string_view plans);

std::string_view family_name(GpuFamily family);

}  // namespace narrows::cuda
