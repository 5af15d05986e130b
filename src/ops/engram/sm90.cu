#include "device/streams/sm90.cuh"

#include "cuda/for_each.cuh"
#include "cuda/sort.cuh"
#include "ops/engram/kernels.h"
#include "ops/engram/reference.h"

namespace narrows {
namespace sm90 {
namespace {

using cuda::FloatVector;
using cuda::kVector;
using cuda::kWarpSize;

constexpr int kThreads = 256;

/// A block takes a few tokens. A thread for each of them hashes its n-grams, and a thread for each result divides.
struct HashWork {
  static constexpr int kMostTokens = 32;
  /// Of all layers together.
  static constexpr int kMostGrams = 32;
  static constexpr int kMostBuckets = kThreads;

  HashParams params;
  int block_tokens;
  Divisor buckets;
  Divisor columns;
  Divisor heads;
};

struct Bucket {
  uint64_t reciprocal;
  uint32_t size;
  uint32_t offset;

  /// The estimate of the quotient is at most one too small, and a size is below 2^31, so 32 bits hold the rest.
  __device__ __forceinline__ uint32_t row_of(uint64_t hash) const {
    const auto rest = static_cast<uint32_t>(hash - __umul64hi(hash, reciprocal) * size);
    return offset + (rest >= size ? rest - size : rest);
  }
};

__device__ __forceinline__ Bucket describe_bucket(const HashWork& work, int index) {
  const int layer = work.columns.divide(index);
  const int column = index - layer * work.columns.value();
  const uint32_t size = work.params.bucket_size(layer, column);
  uint32_t offset = 0;
#pragma unroll 8
  for (int before = 0; before < column; ++before) offset += work.params.bucket_size(layer, before);
  return {UINT64_MAX / size, size, offset};
}

__global__ void __launch_bounds__(kThreads) hash_kernel(const __grid_constant__ HashWork work) {
  __shared__ Bucket buckets[HashWork::kMostBuckets];
  __shared__ uint64_t hashes[HashWork::kMostTokens][HashWork::kMostGrams + 1];
  __shared__ bool is_padding[HashWork::kMostTokens];
  const HashParams& params = work.params;
  const int64_t first = int64_t{blockIdx.x} * work.block_tokens;
  const auto tokens = static_cast<int>(smaller<int64_t>(work.block_tokens, params.requests.rows - first));
  cuda::enter_kernel();

  // The tokens go to the last warp, which rarely has buckets to describe as well.
  if (const int token = kThreads - 1 - threadIdx.x; token < tokens) {
    const RowPlace place = params.requests.place_of(first + token);
    is_padding[token] = place.is_padding();
    if (!place.is_padding()) {
      const HashParams::Window window = params.window(first + token, place.sequence);
      for (int layer = 0, gram = 0; layer < params.layers; ++layer) {
        for (int length = 2; length <= params.longest; ++length)
          hashes[token][gram++] = params.hash(window, layer, length);
      }
    }
  }
  if (threadIdx.x < work.buckets.value()) buckets[threadIdx.x] = describe_bucket(work, threadIdx.x);
  __syncthreads();

  int32_t* out = params.out + first * work.buckets.value();
  for (int index = threadIdx.x; index < tokens * work.buckets.value(); index += kThreads) {
    const int token = work.buckets.divide(index);
    const int bucket = index - token * work.buckets.value();
    const uint64_t hash = hashes[token][work.heads.divide(bucket)];
    out[index] = is_padding[token] ? -1 : static_cast<int32_t>(buckets[bucket].row_of(hash));
  }
}

struct LookupWork {
  static constexpr int kThreadVectors = 4;
  static constexpr int kPlaceBits = 11;
  static constexpr int kFewestSorted = 1024;
  static constexpr int kFewestBlockIds = 48;
  static constexpr int kMostSorted = 1 << kPlaceBits;

  LookupParams params;
  Divisor row_vectors;
  Divisor run;
  /// For the sorting kernel: a block's share of the ids, and the low bits of a row that do not fit a key.
  int block_ids;
  int dropped_bits;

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
  const int end = static_cast<int>(work.params.count) * work.row_vectors.value();
  cuda::release_next_kernel();
  if (kCount == 1 && first < end) {
    // The ids were hashed before the first layer.
    cuda::prefetch_to_l2(static_cast<const int32_t*>(ids.data) +
                         (work.id_index(work.row_vectors.divide(first)) << ids.wide));
  }
  cuda::wait_for_previous_kernel();
  look_up<kTable, kCount>(work, first, end, [](int row) { return row; });
}

/// Random reads of a large table on the host are bound by the translation of their addresses. So each block sorts its
/// ids, and all sweep through the table together.
template <DType kTable>
__global__ void __launch_bounds__(kThreads) sorting_lookup_kernel(const __grid_constant__ LookupWork work) {
  static_assert(LookupWork::kMostSorted == kThreads * cuda::kSortedPerThread);
  __shared__ alignas(16) uint32_t keys[LookupWork::kMostSorted];
  const int first = blockIdx.x * work.block_ids;
  const int count = min(work.block_ids, static_cast<int>(work.params.count) - first);
  cuda::enter_kernel();
  cuda::load_sorted(keys, count, [&](int place) {
    const auto id = static_cast<uint64_t>(work.params.ids[work.id_index(first + place)]);
    return static_cast<uint32_t>(id >> work.dropped_bits) << LookupWork::kPlaceBits | place;
  });
  const int end = count * work.row_vectors.value();
  for (int vector = threadIdx.x; vector < end; vector += kThreads) {
    look_up<kTable, 1>(work, vector, end, [&](int row) { return first + keys[row] % LookupWork::kMostSorted; });
  }
}

template <DType kTable>
void run_lookup(const DeviceCall& call, const LookupParams& params) {
  constexpr int kMany = LookupWork::kThreadVectors;
  const int sm_count = call.gpu().sm_count;
  LookupWork work{params, Divisor(static_cast<int>(params.width / kVector)), Divisor(static_cast<int>(params.run)), 0,
                  0};
  const int64_t vectors = params.count * work.row_vectors.value();
  if (params.on_host && params.count >= LookupWork::kFewestSorted) {
    work.block_ids = static_cast<int>(
        clamped<int64_t>(ceil_div(params.count, sm_count), LookupWork::kFewestBlockIds, LookupWork::kMostSorted));
    work.dropped_bits = std::bit_width(static_cast<uint64_t>(params.rows) >> (32 - LookupWork::kPlaceBits));
    cuda::launch(sorting_lookup_kernel<kTable>, {ceil_div(params.count, work.block_ids), kThreads}, call.stream(),
                 work);
  } else if (vectors <= sm_count * kMany * kThreads) {
    cuda::launch(lookup_kernel<kTable, 1>, {ceil_div(vectors, kThreads), kThreads}, call.stream(), work);
  } else {
    cuda::launch(lookup_kernel<kTable, kMany>,
                 {.blocks = ceil_div(vectors, kMany * kThreads), .threads = kThreads, .blocks_per_sm = 8},
                 call.stream(), work);
  }
}

/// A block holds one stream of one token in registers, between the sums and the update.
struct GateWork {
  static constexpr int kMostThreads = 512;
  static constexpr int kThreadVectors = 4;

  GateParams params;
  Divisor streams;
};

__device__ __forceinline__ GateSums sum_of_warp(const GateSums& sums) {
  return {sum_of_lanes(sums.products), sum_of_lanes(sums.residual_squares), sum_of_lanes(sums.key_squares)};
}

__device__ __forceinline__ GateSums sum_of_block(const GateSums& sums) {
  __shared__ float3 of_warps[GateWork::kMostThreads / kWarpSize];
  const GateSums own = sum_of_warp(sums);
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) of_warps[threadIdx.x / kWarpSize] = {own.products, own.residual_squares, own.key_squares};
  __syncthreads();
  const float3 part = lane < blockDim.x / kWarpSize ? of_warps[lane] : float3{};
  return sum_of_warp({part.x, part.y, part.z});
}

template <DType kType>
__global__ void __launch_bounds__(GateWork::kMostThreads) gate_kernel(const __grid_constant__ GateWork work) {
  constexpr int kCount = GateWork::kThreadVectors;
  const GateParams& params = work.params;
  const int token = work.streams.divide(blockIdx.x);
  const int stream = blockIdx.x - token * work.streams.value();
  const auto vector = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
  const int vectors = params.shape.width / kVector;
  cuda::enter_kernel();

  FloatVector<kType> residual[kCount];
  FloatVector<kType> key[kCount];
  FloatVector<kType> value[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    residual[i] = stream_vector<kType>(params.residual.row(token, stream), vector(i), vector(i) < vectors);
    key[i] = stream_vector<kType>(params.key.row(token, stream), vector(i), vector(i) < vectors);
  }
  const bool applies = params.applies(token);
  GateSums sums;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    FloatVector<DType::kFloat32> weight = {};
    if (vector(i) < vectors) weight = vector_at<DType::kFloat32>(params.weight.row(stream), vector(i));
#pragma unroll
    for (int pair = 0; pair < kVectorPairs; ++pair) {
      sums.add(residual[i].pair(pair).x, weight.pair(pair).x, key[i].pair(pair).x);
      sums.add(residual[i].pair(pair).y, weight.pair(pair).y, key[i].pair(pair).y);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    value[i] = stream_vector<kType>(params.value.row(token), vector(i), vector(i) < vectors);
  const float gate = params.gate(sum_of_block(sums));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (applies) residual[i] = weighted_sum<kType>({residual[i], value[i]}, {1, gate});
    if (vector(i) < vectors) vector_at<kType>(params.out.row(token, stream), vector(i)) = residual[i];
  }
}

}  // namespace
}  // namespace sm90

void engram_hash_sm90(const DeviceCall& call, const HashParams& params) {
  using sm90::HashWork;
  const int64_t tokens = params.requests.rows;
  const int buckets = params.layers * params.columns();
  if (buckets > HashWork::kMostBuckets || params.layers * (params.longest - 1) > HashWork::kMostGrams) {
    return cuda::launch_for_each(call.stream(), tokens, ReferenceHash{params});
  }
  const auto block_tokens =
      static_cast<int>(smaller<int64_t>(ceil_div(tokens, call.gpu().sm_count), HashWork::kMostTokens));
  const HashWork work{params, block_tokens, Divisor(buckets), Divisor(params.columns()), Divisor(params.heads)};
  cuda::launch(sm90::hash_kernel, {ceil_div(tokens, block_tokens), sm90::kThreads}, call.stream(), work);
}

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

void engram_gate_sm90(const DeviceCall& call, const GateParams& params) {
  using sm90::GateWork;
  const int64_t rows = params.shape.tokens * params.shape.streams;
  const int64_t threads =
      round_up(ceil_div(params.shape.width, cuda::kVector * GateWork::kThreadVectors), cuda::kWarpSize);
  if (threads > GateWork::kMostThreads || !is_aligned(params.out.data, 16)) {
    return cuda::launch_for_each(call.stream(), rows, ReferenceGate{params});
  }
  cuda::with_float_type(params.shape.dtype, [&](auto type) {
    cuda::launch(sm90::gate_kernel<decltype(type)::value>,
                 {.blocks = rows, .threads = static_cast<int>(threads), .blocks_per_sm = 8}, call.stream(),
                 GateWork{params, Divisor(params.shape.streams)});
  });
}

const void* pinned_address(const void* host) {
  cudaPointerAttributes attributes{};
  cuda::check(cudaPointerGetAttributes(&attributes, host), "asking whether memory is pinned");
  return attributes.type == cudaMemoryTypeUnregistered ? nullptr : attributes.devicePointer;
}

}  // namespace narrows
