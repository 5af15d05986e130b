// TMA, the Tensor Memory Accelerator: asynchronous copies between global and shared memory, each issued by one thread.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "cuda/global_memory.cuh"
#include "cuda/sm90/mbarrier.cuh"

namespace narrows::cuda {

/// The usual box width, with the 128-byte swizzle: in each eight rows, 16-byte chunk c of row r is stored at c ^ r. A
/// box of half that width has the 64-byte swizzle, c ^ (r / 2).
inline constexpr int kSwizzleBytes = 128;

struct MatrixInMemory {
  const void* data;   // It and `stride_bytes` are multiples of 16.
  int element_bytes;  // 1 or 2.
  int64_t rows;
  int64_t columns;
  int64_t stride_bytes;
};

/// A further axis along which a matrix repeats, and the size of a box there. The stride is a multiple of 16, and may
/// make the matrices overlap or interleave.
struct OuterAxis {
  int64_t size;
  int64_t stride_bytes;
  int box = 1;
};

/// A tensor map for boxes of `box_rows` rows. Out of bounds, loads give zeros and stores do nothing.
CUtensorMap make_tensor_map(const MatrixInMemory& matrix, int box_rows, int box_bytes = kSwizzleBytes,
                            std::initializer_list<OuterAxis> outer = {});

/// A tensor map, and the coordinates of a box in it.
struct Box {
  const CUtensorMap* map;
  int row;
  int column;
};

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ void tma_load(uint32_t to, const Box& box, Mbarrier done, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(box.map), "r"(box.column), "r"(box.row), "r"(done.address), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

/// For a map with three outer axes. `coordinates` start with the column and the row.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap* map, const int (&coordinates)[5],
                                         Mbarrier done, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), "r"(coordinates[0]), "r"(coordinates[1]), "r"(coordinates[2]), "r"(coordinates[3]), "r"(coordinates[4]),
      "r"(done.address), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

/// Loads to the same offset, and signals the same barrier, in each CTA of the cluster whose bit is set.
__device__ __forceinline__ void tma_load_multicast(uint32_t to, const Box& box, Mbarrier done, uint16_t cta_mask,
                                                   CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(box.map), "r"(box.column), "r"(box.row), "r"(done.address), "h"(cta_mask), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

/// A contiguous copy, with no tensor map. The addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_load(uint32_t to, const void* from, int bytes, Mbarrier done, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

__device__ __forceinline__ void tma_store(const Box& box, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(box.map),
               "r"(box.column), "r"(box.row), "r"(from)
               : "memory");
}

/// For a map with one outer axis.
__device__ __forceinline__ void tma_store(const Box& box, int layer, uint32_t from, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(
          box.map),
      "r"(box.column), "r"(box.row), "r"(layer), "r"(from), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

__device__ __forceinline__ void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but this thread's latest kPending groups of stores have read their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace narrows::cuda
