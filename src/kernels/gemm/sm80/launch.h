// The entries to the mma.sync kernels. Each format's are compiled in a file of their own.
#pragma once

#include "kernels/gemm/cuda/stream_k.h"
#include "kernels/gemm/grouped_params.h"
#include "kernels/gemm/sm80/plan.h"

namespace narrows::gemm::sm80 {

struct Arguments {
  GemmParams params;
  Plan plan;
  /// Without a list of tiles, the GEMM is dense.
  GroupedWork work = {};
  int64_t expert_bytes = 0;
  StreamKWorkspace stream_k = {};
};

template <WeightFormat kFormat>
void launch(const Arguments& arguments, void* stream);

/// Writes only the rows of `out` that are in some tile, and reads only the experts that have one. It fuses no SwiGLU.
void run_grouped_gemm(const DeviceCall& call, const GroupedGemmParams& params, const ExpertTiling& tiling,
                      const GroupedWork& work);

}  // namespace narrows::gemm::sm80
