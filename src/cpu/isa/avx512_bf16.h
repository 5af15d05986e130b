// What Isa::kAvx512Bf16 adds to avx512_vnni.h. It has no compiler flags of its own, so that only the one kernel that
// needs these is compiled for it: callers ask current_isa() first.
#pragma once

#include "cpu/isa/avx512_vnni.h"

namespace narrows::cpu::NARROWS_ISA {

/// Multiplies two bfloat16 by two others in each lane, and adds the products to its sum. Subnormals count as zeros.
NARROWS_INLINE F32 add_bfloat16_pairs(F32 acc, U32 a, U32 b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
  return acc;
}

/// Replaces each byte by the entry of a table of 128 bytes that its low seven bits name.
NARROWS_INLINE U32 look_up_128_bytes(const uint8_t* table, U32 indices) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(load<U32>(table)), "v"(load<U32>(table + kVectorBytes)));
  return indices;
}

}  // namespace narrows::cpu::NARROWS_ISA
