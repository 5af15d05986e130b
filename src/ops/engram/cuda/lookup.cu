// engram_lookup on the GPU, from a table there or in pinned host memory.
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/sort.cuh"
#include "cuda/warp.cuh"
#include "kernels/residual/cuda.cuh"
#include "ops/engram/params.h"

namespace narrows {
namespace cuda {
namespace {

constexpr int kThreads = 256;

struct LookupArgs {
  static constexpr int kThreadVectors = 4;

  LookupParams params;
  FastDivmod row_vectors;
  FastDivmod run;

  [[nodiscard]] NARROWS_INLINE int vectors() const { return static_cast<int>(params.count) * row_vectors.value(); }

  __device__ __forceinline__ int64_t id_index(int position) const {
    const int runs = run.divide(position);
    return runs * params.run_stride + (position - runs * run.value());
  }
};

/// The codes and the scale of one output vector. The default decodes to zeros.
template <DType kTable>
struct TableVector {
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
        const float2 pair = decode_pair < kTable == DType::kInt8 ? CodeType::kInt8 : CodeType::kFp8 > (codes, i);
        result.set_pair(i, pair.x * factor, pair.y * factor);
      }
      return result;
    } else {
      return codes;
    }
  }
};

/// Handles the vectors first, first + kThreads and so on, below `end`, and issues all their loads before it uses any.
/// Rows may be visited in any order: position_of(i) is the position in `ids` of the ith row visited.
template <DType kTable, int kCount, class PositionOf>
__device__ __forceinline__ void look_up(const LookupArgs& args, int first, int end, PositionOf position_of) {
  const LookupParams& params = args.params;
  int64_t rows[kCount];
  int vectors[kCount];
  int targets[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int vector = min(first + i * kThreads, end - 1);
    const int row = args.row_vectors.divide(vector);
    const int position = position_of(row);
    vectors[i] = vector - row * args.row_vectors.value();
    targets[i] = position * args.row_vectors.value() + vectors[i];
    rows[i] = params.ids[args.id_index(position)];
  }
  TableVector<kTable> fetched[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i * kThreads < end && params.contains(rows[i])) fetched[i].fetch(params, rows[i], vectors[i] * kVector);
  }
  auto* out = reinterpret_cast<FloatVector<DType::kBFloat16>*>(params.out);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i * kThreads < end) out[targets[i]] = fetched[i].decoded(params.scales.dtype);
  }
}

template <DType kTable, int kCount>
__global__ void __launch_bounds__(kThreads) lookup_kernel(const __grid_constant__ LookupArgs args) {
  const Ids& ids = args.params.ids;
  const int first = blockIdx.x * (kCount * kThreads) + threadIdx.x;
  const int end = args.vectors();
  pdl_launch_dependents();
  if (kCount == 1 && first < end) {
    // The ids are usually hashed before the first layer, so they can be prefetched ahead of pdl_wait.
    prefetch_to_l2(static_cast<const int32_t*>(ids.data) +
                   (args.id_index(args.row_vectors.divide(first)) << ids.is_int64));
  }
  pdl_wait();
  look_up<kTable, kCount>(args, first, end, [](int row) { return row; });
}

/// Random reads of a large table in host memory are bound by the GPU's TLB misses, and nearby rows share a TLB entry.
/// So a large call visits the rows in ascending order.
struct SortedLookupArgs {
  static constexpr int kMinIds = 1024;
  static constexpr int kPositionBits = 13;
  static constexpr int kMaxCtaIds = 1 << kPositionBits;

  LookupArgs lookup;
  /// The low bits of a row index that do not fit a sort key.
  int dropped_bits;
  /// The positions of all ids, in the order to visit them.
  int32_t* order;
  /// A global counter: the first vector that no warp has claimed.
  int32_t* next_vector;
};

/// Each of B CTAs sorts every Bth id. The sorted lists rise at about the same rate, so interleaving them approximates a
/// merge.
__global__ void __launch_bounds__(SortedLookupArgs::kMaxCtaIds / kSortedPerThread)
    sort_ids_kernel(const __grid_constant__ SortedLookupArgs args) {
  __shared__ alignas(16) uint32_t keys[SortedLookupArgs::kMaxCtaIds];
  const LookupParams& params = args.lookup.params;
  const auto position_of = [](int i) -> int { return i * gridDim.x + blockIdx.x; };
  const int count = (static_cast<int>(params.count) - 1 - blockIdx.x) / gridDim.x + 1;
  pdl_launch_dependents_and_wait();
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.next_vector = 0;
  load_sorted(keys, count, [&](int i) {
    const int64_t row = clamped<int64_t>(params.ids[args.lookup.id_index(position_of(i))], 0, params.rows);
    return static_cast<uint32_t>(row >> args.dropped_bits) << SortedLookupArgs::kPositionBits | i;
  });
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    args.order[position_of(i)] = position_of(keys[i] % SortedLookupArgs::kMaxCtaIds);
  }
}

/// Warps claim their work from a counter, since with a static schedule they would drift apart in the table. There is
/// one CTA for each SM, since more warps would evict each other's TLB entries.
template <DType kTable>
__global__ void __launch_bounds__(kThreads) sorted_lookup_kernel(const __grid_constant__ SortedLookupArgs args) {
  const int lane = threadIdx.x % kWarpSize;
  const auto take = [&] { return __shfl_sync(kFullMask, lane == 0 ? atomicAdd(args.next_vector, kWarpSize) : 0, 0); };
  const int end = args.lookup.vectors();
  pdl_launch_dependents_and_wait();
  for (int first = take(); first < end; first = take()) {
    look_up<kTable, 1>(args.lookup, first + lane, end, [&](int row) { return args.order[row]; });
  }
}

template <DType kTable>
void run_sorted_lookup(const DeviceCall& call, const LookupArgs& lookup) {
  const LookupParams& params = lookup.params;
  const Tensor scratch = call.scratch(DType::kInt32, {params.count + 1});
  auto* order = static_cast<int32_t*>(scratch.data);
  const auto dropped_bits =
      std::bit_width(static_cast<uint64_t>(params.rows) >> (32 - SortedLookupArgs::kPositionBits));
  const SortedLookupArgs args{lookup, static_cast<int>(dropped_bits), order, order + params.count};
  const int64_t lists = ceil_div(params.count, SortedLookupArgs::kMaxCtaIds);
  launch(sort_ids_kernel, {lists, sorting_threads(ceil_div(params.count, lists))}, call.stream(), args);
  launch(sorted_lookup_kernel<kTable>, {call.gpu().sm_count, kThreads}, call.stream(), args);
}

template <DType kTable>
void run_lookup(const DeviceCall& call, const LookupArgs& args) {
  constexpr int kMany = LookupArgs::kThreadVectors;
  const int vectors = args.vectors();
  if (vectors <= call.gpu().sm_count * kMany * kThreads) {
    launch(lookup_kernel<kTable, 1>, {ceil_div(vectors, kThreads), kThreads}, call.stream(), args);
  } else {
    launch(lookup_kernel<kTable, kMany>,
           {.blocks = ceil_div(vectors, kMany * kThreads), .threads = kThreads, .blocks_per_sm = 8}, call.stream(),
           args);
  }
}

LookupArgs make_args(const LookupParams& params) {
  return {params, FastDivmod(static_cast<int>(params.width / kVector)), FastDivmod(static_cast<int>(params.run))};
}

/// Calls body(tag), where decltype(tag)::value is the table's dtype.
template <class Body>
void with_table_type(DType dtype, Body body) {
  if (dtype == DType::kInt8) return body(std::integral_constant<DType, DType::kInt8>());
  if (dtype == DType::kFloat8E4M3) return body(std::integral_constant<DType, DType::kFloat8E4M3>());
  body(std::integral_constant<DType, DType::kBFloat16>());
}

}  // namespace
}  // namespace cuda

std::string_view engram_lookup_cuda_unsupported_reason(const DeviceCall& /*call*/, const LookupParams& params) {
  const TableView& table = params.table;
  if (table.column_stride != 1 || table.row_stride % cuda::kVector != 0 ||
      !is_aligned(table.data, cuda::kVector * size_of(table.dtype))) {
    return "the table's rows must be contiguous and aligned to 8 elements";
  }
  if (params.count * params.width / cuda::kVector > INT32_MAX / 2) return "the output is too large";
  return is_aligned(params.out, 16) ? "" : "the output must be aligned to 16 bytes";
}

std::string_view engram_lookup_sorted_cuda_unsupported_reason(const DeviceCall& call, const LookupParams& params) {
  if (params.count < cuda::SortedLookupArgs::kMinIds) return "sorting needs at least 1024 ids";
  return engram_lookup_cuda_unsupported_reason(call, params);
}

void engram_lookup_cuda(const DeviceCall& call, const LookupParams& params) {
  cuda::with_table_type(params.table.dtype,
                        [&](auto type) { cuda::run_lookup<decltype(type)::value>(call, cuda::make_args(params)); });
}

void engram_lookup_sorted_cuda(const DeviceCall& call, const LookupParams& params) {
  cuda::with_table_type(params.table.dtype, [&](auto type) {
    cuda::run_sorted_lookup<decltype(type)::value>(call, cuda::make_args(params));
  });
}

const void* pinned_address(const void* host) {
  cudaPointerAttributes attributes{};
  cuda::check(cudaPointerGetAttributes(&attributes, host), "asking whether memory is pinned");
  return attributes.type == cudaMemoryTypeUnregistered ? nullptr : attributes.devicePointer;
}

}  // namespace narrows
