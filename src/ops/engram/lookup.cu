// engram_lookup on the GPU, from a table there or in pinned host memory.
#include "cuda/for_each.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/sort.cuh"
#include "cuda/warp.cuh"
#include "kernels/residual/sm90.cuh"
#include "ops/engram/kernels.h"
#include "ops/engram/reference.h"

namespace narrows {
namespace sm90 {
namespace {

using cuda::FloatVector;
using cuda::kVector;

constexpr int kThreads = 256;

struct LookupWork {
  static constexpr int kThreadVectors = 4;

  LookupParams params;
  FastDivmod row_vectors;
  FastDivmod run;

  [[nodiscard]] NARROWS_INLINE int vectors() const { return static_cast<int>(params.count) * row_vectors.value(); }

  __device__ __forceinline__ int64_t id_index(int place) const {
    const int runs = run.divide(place);
    return runs * params.run_stride + (place - runs * run.value());
  }
};

/// What one vector of the result is made of. The default gives zeros.
template <DType kTable>
struct Fetched {
  static constexpr bool kCoded = kTable != DType::kBFloat16;
  using Codes = std::conditional_t<kCoded, uint64_t, FloatVector<DType::kBFloat16>>;

  Codes codes = {};
  uint32_t scale = 0;

  __device__ __forceinline__ void fetch(const LookupParams& params, int64_t row, int column) {
    constexpr int kBytes = sizeof(Codes) / kVector;
    const auto* table = static_cast<const uint8_t*>(params.table.data);
    codes = *reinterpret_cast<const Codes*>(table + (row * params.table.row_stride + column) * kBytes);
    if constexpr (kCoded) {
      const int64_t index = params.scales.index(row, column / LookupParams::kGroup);
      scale = params.scales.dtype == DType::kUInt8 ? static_cast<const uint8_t*>(params.scales.data)[index]
                                                   : static_cast<const uint32_t*>(params.scales.data)[index];
    }
  }

  __device__ __forceinline__ FloatVector<DType::kBFloat16> decoded(DType scale_type) const {
    if constexpr (kCoded) {
      const float factor = scale_type == DType::kUInt8 ? decode_e8m0(scale) : bits_float(scale);
      FloatVector<DType::kBFloat16> result;
#pragma unroll
      for (int i = 0; i < kVectorPairs; ++i) {
        const float2 pair = cuda::decode_pair < kTable == DType::kInt8 ? CodeType::kInt8 : CodeType::kFp8 > (codes, i);
        result.set_pair(i, pair.x * factor, pair.y * factor);
      }
      return result;
    } else {
      return codes;
    }
  }
};

/// Does the vectors first, first + kThreads and so on, below `end`, and asks for all of them before it uses any. Rows
/// are counted in any order: place_of(row) is the place of its id.
template <DType kTable, int kCount, class PlaceOf>
__device__ __forceinline__ void look_up(const LookupWork& work, int first, int end, PlaceOf place_of) {
  const LookupParams& params = work.params;
  int64_t rows[kCount];
  int vectors[kCount];
  int targets[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int vector = min(first + i * kThreads, end - 1);
    const int row = work.row_vectors.divide(vector);
    const int place = place_of(row);
    vectors[i] = vector - row * work.row_vectors.value();
    targets[i] = place * work.row_vectors.value() + vectors[i];
    rows[i] = params.ids[work.id_index(place)];
  }
  Fetched<kTable> fetched[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i * kThreads < end && params.holds(rows[i])) fetched[i].fetch(params, rows[i], vectors[i] * kVector);
  }
  auto* out = reinterpret_cast<FloatVector<DType::kBFloat16>*>(params.out);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i * kThreads < end) out[targets[i]] = fetched[i].decoded(params.scales.dtype);
  }
}

template <DType kTable, int kCount>
__global__ void __launch_bounds__(kThreads) lookup_kernel(const __grid_constant__ LookupWork work) {
  const Ids& ids = work.params.ids;
  const int first = blockIdx.x * (kCount * kThreads) + threadIdx.x;
  const int end = work.vectors();
  cuda::pdl_launch_dependents();
  if (kCount == 1 && first < end) {
    // The ids were hashed before the first layer.
    cuda::prefetch_to_l2(static_cast<const int32_t*>(ids.data) +
                         (work.id_index(work.row_vectors.divide(first)) << ids.wide));
  }
  cuda::pdl_wait();
  look_up<kTable, kCount>(work, first, end, [](int row) { return row; });
}

/// Random reads of a large table on the host are bound by the GPU's translation of their addresses, and neighbouring
/// rows share a translation. So a long call goes through the table in order.
struct SortedWork {
  static constexpr int kFewestIds = 1024;
  static constexpr int kPlaceBits = 13;
  static constexpr int kMaxBlockIds = 1 << kPlaceBits;

  LookupWork lookup;
  /// The low bits of a row that do not fit a key.
  int dropped_bits;
  /// The places of all ids.
  int32_t* order;
  /// The first vector that no warp has taken.
  int32_t* next_vector;
};

/// Each of B blocks sorts every Bth id. Their lists rise at about the same pace, so interleaving them does for a merge.
__global__ void __launch_bounds__(SortedWork::kMaxBlockIds / cuda::kSortedPerThread)
    order_kernel(const __grid_constant__ SortedWork work) {
  __shared__ alignas(16) uint32_t keys[SortedWork::kMaxBlockIds];
  const LookupParams& params = work.lookup.params;
  const auto place_of = [](int i) -> int { return i * gridDim.x + blockIdx.x; };
  const int count = (static_cast<int>(params.count) - 1 - blockIdx.x) / gridDim.x + 1;
  cuda::pdl_launch_dependents_and_wait();
  if (blockIdx.x == 0 && threadIdx.x == 0) *work.next_vector = 0;
  cuda::load_sorted(keys, count, [&](int i) {
    const int64_t row = clamped<int64_t>(params.ids[work.lookup.id_index(place_of(i))], 0, params.rows);
    return static_cast<uint32_t>(row >> work.dropped_bits) << SortedWork::kPlaceBits | i;
  });
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    work.order[place_of(i)] = place_of(keys[i] % SortedWork::kMaxBlockIds);
  }
}

/// Warps with fixed shares would drift apart, and more of them would push out each other's translations.
template <DType kTable>
__global__ void __launch_bounds__(kThreads) ordered_lookup_kernel(const __grid_constant__ SortedWork work) {
  const int lane = threadIdx.x % cuda::kWarpSize;
  const auto take = [&] {
    return __shfl_sync(cuda::kFullMask, lane == 0 ? atomicAdd(work.next_vector, cuda::kWarpSize) : 0, 0);
  };
  const int end = work.lookup.vectors();
  cuda::pdl_launch_dependents_and_wait();
  for (int first = take(); first < end; first = take()) {
    look_up<kTable, 1>(work.lookup, first + lane, end, [&](int row) { return work.order[row]; });
  }
}

template <DType kTable>
void look_up_in_order(const DeviceCall& call, const LookupWork& lookup) {
  const LookupParams& params = lookup.params;
  const Tensor scratch = call.scratch(DType::kInt32, {params.count + 1});
  auto* order = static_cast<int32_t*>(scratch.data);
  const auto dropped_bits = std::bit_width(static_cast<uint64_t>(params.rows) >> (32 - SortedWork::kPlaceBits));
  const SortedWork work{lookup, static_cast<int>(dropped_bits), order, order + params.count};
  const int64_t lists = ceil_div(params.count, SortedWork::kMaxBlockIds);
  cuda::launch(order_kernel, {lists, cuda::sorting_threads(ceil_div(params.count, lists))}, call.stream(), work);
  cuda::launch(ordered_lookup_kernel<kTable>, {call.gpu().sm_count, kThreads}, call.stream(), work);
}

template <DType kTable>
void run_lookup(const DeviceCall& call, const LookupParams& params) {
  constexpr int kMany = LookupWork::kThreadVectors;
  const LookupWork work{params, FastDivmod(static_cast<int>(params.width / kVector)),
                        FastDivmod(static_cast<int>(params.run))};
  const int vectors = work.vectors();
  if (params.on_host && params.count >= SortedWork::kFewestIds) {
    look_up_in_order<kTable>(call, work);
  } else if (vectors <= call.gpu().sm_count * kMany * kThreads) {
    cuda::launch(lookup_kernel<kTable, 1>, {ceil_div(vectors, kThreads), kThreads}, call.stream(), work);
  } else {
    cuda::launch(lookup_kernel<kTable, kMany>,
                 {.blocks = ceil_div(vectors, kMany * kThreads), .threads = kThreads, .blocks_per_sm = 8},
                 call.stream(), work);
  }
}

}  // namespace
}  // namespace sm90

void engram_lookup_sm90(const DeviceCall& call, const LookupParams& params) {
  const TableView& table = params.table;
  const int64_t vectors = params.count * params.width / cuda::kVector;
  if (table.column_stride != 1 || table.row_stride % cuda::kVector != 0 || vectors > INT32_MAX / 2 ||
      !is_aligned(table.data, cuda::kVector * size_of(table.dtype)) || !is_aligned(params.out, 16)) {
    return cuda::launch_for_each(call.stream(), params.count * params.width, ReferenceLookup{params});
  }
  if (table.dtype == DType::kInt8) return sm90::run_lookup<DType::kInt8>(call, params);
  if (table.dtype == DType::kFloat8E4M3) return sm90::run_lookup<DType::kFloat8E4M3>(call, params);
  sm90::run_lookup<DType::kBFloat16>(call, params);
}

const void* pinned_address(const void* host) {
  cudaPointerAttributes attributes{};
  cuda::check(cudaPointerGetAttributes(&attributes, host), "asking whether memory is pinned");
  return attributes.type == cudaMemoryTypeUnregistered ? nullptr : attributes.devicePointer;
}

}  // namespace narrows
