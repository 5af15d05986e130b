// stmatrix: stores MMA accumulator fragments to shared memory as rows of 16 bytes.
#pragma once

#include <cstdint>

namespace narrows::cuda {

/// Stores four 8 × 8 matrices of 16-bit elements. Lane 4r + q supplies the columns 2q and 2q + 1 of row r in each, and
/// lane 8i + c gives the address that row c of matrix i goes to, or its column c if transposed.
template <bool kTransposed>
__device__ __forceinline__ void stmatrix_x4(uint32_t address, const uint32_t (&matrices)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(matrices[0]),
                 "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
  }
}

/// The same for two matrices, transposed. The addresses of the last 16 lanes are ignored.
__device__ __forceinline__ void stmatrix_x2_trans(uint32_t address, const uint32_t (&matrices)[2]) {
  asm volatile("stmatrix.sync.aligned.x2.trans.m8n8.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(matrices[0]),
               "r"(matrices[1])
               : "memory");
}

}  // namespace narrows::cuda
