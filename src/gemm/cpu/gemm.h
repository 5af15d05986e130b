// The part of the CPU's matrix product that is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"
#include "gemm/params.h"
#include "narrows/context.h"

namespace narrows {

struct CpuGemmPlan {
  int64_t workers;
  int64_t scratch_bytes;
};

template <cpu::Isa kIsa>
CpuGemmPlan plan_cpu_gemm(const Context& context, const GemmParams& params);

template <cpu::Isa kIsa>
void run_cpu_gemm(const Context& context, const GemmParams& params, const CpuGemmPlan& plan, uint8_t* scratch);

}  // namespace narrows
