// The tensor memory accelerator: asynchronous copies between global and shared memory, each issued by one thread.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "cuda/sync.cuh"

namespace narrows::cuda {

/// The usual width of a box. Within each eight rows, 16-byte piece p of row r lies at place p ^ r in shared memory. In
/// a box of half that width, it lies at p ^ (r / 2).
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

/// Describes boxes of `box_rows` rows. Outside the matrix, loads give zeros and stores do nothing.
CUtensorMap make_tensor_map(const MatrixInMemory& matrix, int box_rows, int box_bytes = kSwizzleBytes,
                            std::initializer_list<OuterAxis> outer = {});

/// What a copy tells L2 about its data.
enum class Reuse : uint64_t { kLikely = 0x1000000000000000, kNone = 0x12F0000000000000 };

struct Box {
  const CUtensorMap* map;
  int row;
  int column;
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ void load_box(uint32_t to, const Box& box, Barrier done, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(box.map), "r"(box.column), "r"(box.row), "r"(done.address), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

/// For a map with three outer axes. `place` starts with the column and the row.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap* map, const int (&place)[5], Barrier done,
                                         Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(map), "r"(place[0]), "r"(place[1]), "r"(place[2]), "r"(place[3]), "r"(place[4]), "r"(done.address),
      "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

/// Loads to the same place, and signals the same barrier, in each block of the cluster whose bit is set.
__device__ __forceinline__ void multicast_box(uint32_t to, const Box& box, Barrier done, uint16_t blocks, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(box.map), "r"(box.column), "r"(box.row), "r"(done.address), "h"(blocks), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

/// The addresses and the size are multiples of 16.
__device__ __forceinline__ void load_bytes(uint32_t to, const void* from, int bytes, Barrier done, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

/// The same from this block's shared memory to another's in the cluster. `to` and `done` are of address_in_block.
__device__ __forceinline__ void copy_to_block(uint32_t to, uint32_t from, int bytes, Barrier done) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "r"(from), "r"(bytes), "r"(done.address)
               : "memory");
}

/// Each thread that wrote shared memory calls this before the sync after which a store_box reads it.
__device__ __forceinline__ void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void store_box(const Box& box, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(box.map),
               "r"(box.column), "r"(box.row), "r"(from)
               : "memory");
}

/// For a map with one outer axis.
__device__ __forceinline__ void store_box(const Box& box, int layer, uint32_t from, Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(
          box.map),
      "r"(box.column), "r"(box.row), "r"(layer), "r"(from), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until this thread's committed stores, but for the latest kPending commits, have read their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace narrows::cuda
