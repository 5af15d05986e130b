// What this build of the library is, and what it finds on this machine.
#pragma once

#include <string_view>

namespace narrows {

std::string_view version();

/// Whether the GPU kernels were compiled in.
bool built_with_cuda();

/// "sm90" or "sm80": the family of kernels that the GPU with this index uses. Throws std::runtime_error if it has none.
std::string_view gpu_family(int index);

/// The instruction set of the CPU kernels: the best that the processor has, or the one named by NARROWS_CPU_ISA.
std::string_view cpu_instruction_set();

}  // namespace narrows
