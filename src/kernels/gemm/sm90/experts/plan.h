// Launch plans of the products by experts. The host knows only the average load, and each tile adapts to its own.
#pragma once

#include "kernels/gemm/experts.h"
#include "kernels/gemm/sm90/experts/groups.h"
#include "kernels/gemm/sm90/plan.h"
#include "runtime/device_call.h"

namespace narrows::sm90 {

/// What the products over one list of groups agree on.
struct Grouping {
  bool tokens_left = false;
  /// The most tokens in a group: kLeftLines, or on the right one of kGroupWidths.
  int capacity = 0;
  /// A tile takes as long as if its tokens were rounded up to a multiple of this.
  int step = 0;
  /// The length of the list, and the tokens that it can span, gaps included.
  int groups = 0;
  int tokens = 0;
};

/// The most tokens that a tile of this kind can have.
constexpr int widest_group(GemmKind kind) {
  if (kind == GemmKind::kInt4FloatGroups) return 96;
  return kind == GemmKind::kFp8Block ? 144 : 256;
}

/// For up to `tokens` tokens, however they fall to the experts, and two products over the same groups.
Grouping choose_grouping(int64_t tokens, int64_t experts, const GemmParams& first, const GemmParams& second);

Plan plan_experts(const GemmParams& params, const cuda::DeviceProps& gpu, const Grouping& grouping);

/// Whether GroupedWork::swiglu_limit may be set. Four-bit weights need one group scale a slice at most.
bool can_gate(const GemmParams& params, const Grouping& grouping);

/// The tokens in one copy to a stage. It divides the capacity.
int box_tokens(const DenseTiles& tiles);

/// Writes the rows of `out` that are in a group, and no others. Reads no expert that has no group.
void multiply_groups(const DeviceCall& call, const ExpertParams& params, const Grouping& grouping,
                     const GroupedWork& work);

/// Each kind is compiled in a file of its own.
template <GemmKind kKind>
void launch_experts(const DeviceCall& call, const ExpertParams& params, const Plan& plan, const GroupedWork& work);

}  // namespace narrows::sm90
