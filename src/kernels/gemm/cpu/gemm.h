// The part of the CPU GEMM that is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "kernels/gemm/params.h"
#include "narrows/context.h"

namespace narrows {

/// GEMMs of one format and one K, which run together. Weights that were packed for a GPU also have one N, and no bias.
struct CpuGemms {
  const GemmParams* list;
  int64_t count;
};

/// Scratch memory holds the prepared tiles of all the GEMMs, and then each worker's own bytes.
struct CpuGemmPlan {
  int64_t tiles = 0;
  int64_t prepared_bytes = 0;
  int64_t workers = 0;
  int64_t worker_bytes = 0;
};

/// The same for every instruction set.
template <cpu::Isa kIsa>
bool has_microkernel(WeightFormat format);

template <cpu::Isa kIsa>
CpuGemmPlan plan_cpu_gemm(const Context& context, CpuGemms gemms);

template <cpu::Isa kIsa>
void run_cpu_gemm(const Context& context, CpuGemms gemms, const CpuGemmPlan& plan, uint8_t* scratch);

}  // namespace narrows
