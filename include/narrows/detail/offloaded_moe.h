// fused_moe for experts that stay in host memory. See docs/models.md.
#pragma once

#include "narrows/moe.h"

namespace narrows::detail {

/// fused_moe of a float `x` on a GPU. If both weights lie in pinned host memory, the CPU runs a share of the chosen
/// experts while the GPU reads the others over the link. That share is NARROWS_CPU_SHARE, or else the fastest: the
/// first call of each size outside a capture times a few, and so waits for the stream.
///
/// The CPU's threads are a pool of the library's own, as large as the first call's executor.
void offloaded_moe(const Context& context, const FusedMoeArguments& arguments);

}  // namespace narrows::detail
