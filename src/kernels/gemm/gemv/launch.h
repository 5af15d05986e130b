// The entries to the dense GEMV kernels.
#pragma once

#include "kernels/gemm/gemv/plan.h"

namespace narrows::gemm::gemv {

struct Arguments {
  GemmParams params;
  Plan plan;
  /// Of the strips among the CTAs.
  Partition ctas;
  /// log2 of the threads that store one token's results.
  int row_shift = 0;
};

/// Each width of activations is compiled in a file of its own.
template <int kTokenBytes>
void launch(const Arguments& arguments, void* stream);

/// Whether there are kernels for this weight's format, here and for experts.
bool is_compiled(const GemmParams& params);

}  // namespace narrows::gemm::gemv
