// The part of the CPU's matrix product that is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "kernels/gemm/params.h"
#include "narrows/context.h"

namespace narrows {

/// Products of one kind and one depth, which run together.
struct CpuProducts {
  const GemmParams* list;
  int64_t count;
};

/// Scratch memory holds the prepared tiles of all the products, and then each worker's own bytes.
struct CpuGemmPlan {
  int64_t tiles = 0;
  int64_t prepared_bytes = 0;
  int64_t workers = 0;
  int64_t worker_bytes = 0;
};

template <cpu::Isa kIsa>
CpuGemmPlan plan_cpu_gemm(const Context& context, CpuProducts products);

template <cpu::Isa kIsa>
void run_cpu_gemm(const Context& context, CpuProducts products, const CpuGemmPlan& plan, uint8_t* scratch);

}  // namespace narrows
