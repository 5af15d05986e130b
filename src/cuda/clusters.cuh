// For kernels whose clusters stay until all work is done.
#pragma once

#include "cuda/launch.cuh"

namespace narrows::cuda {

/// How many clusters of this shape the current GPU runs at once, whatever `shape.blocks`. That may be none, as on a
/// part of a divided GPU. Clusters of more than eight blocks can be launched only after this call.
int count_resident_clusters(const void* kernel, const LaunchShape& shape);

}  // namespace narrows::cuda
