// Reads rows of floats, and quantizes them into a GEMM's activations, with the bits that `quantize` gives.
#pragma once

#include <bit>
#include <type_traits>

#include "cuda/encode.cuh"
#include "cuda/float_types.h"
#include "cuda/global_memory.cuh"
#include "cuda/launch.cuh"
#include "cuda/registers.cuh"
#include "cuda/warp.cuh"
#include "ops/moe/experts/cuda/launch.h"

namespace narrows::moe {

using cuda::kVector;
using cuda::with_float_type;

template <DType kType>
__device__ __noinline__ cuda::FloatVector<kType> gather_vector(const void* row, int first, int size) {
  const auto at = [&](int index) { return index >= 0 && index < size ? load_float(row, kType, index) : 0; };
  cuda::FloatVector<kType> vector;
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i) vector.set_pair(i, at(first + 2 * i), at(first + 2 * i + 1));
  return vector;
}

/// Eight columns of the row that starts at element `start`, with zeros where it has none, or if it is not `live`.
template <DType kType, bool kAligned>
__device__ __forceinline__ cuda::FloatVector<kType> load_vector(const FloatRows& rows, int64_t start, int column,
                                                                bool live) {
  using Vector = cuda::FloatVector<kType>;
  const char* row = static_cast<const char*>(rows.data) + start * Vector::kBytes;
  const int first = column - rows.first_column;
  if constexpr (!kAligned) return gather_vector<kType>(row, first, live ? rows.size : 0);
  Vector vector = {};
  if (live && static_cast<unsigned>(first) < static_cast<unsigned>(rows.size)) {
    vector = *reinterpret_cast<const Vector*>(row + int64_t{first} * Vector::kBytes);
  }
  return vector;
}

/// A power of two of whole warps holds a row, or one pass over it, in registers.
inline constexpr int kHeldVectors = 4;
inline constexpr int kMaxRowLanes = 256;

/// log2 of the lanes for each row. Few rows are bound by latency, and take as many threads as they can use.
inline int lane_shift(int64_t rows, int columns, const cuda::DeviceProps& gpu) {
  const int64_t vectors = ceil_div(columns, kVector);
  const int64_t lanes = rows * vectors <= gpu.sm_count * 1024 ? vectors : ceil_div(vectors, kHeldVectors);
  return std::bit_width(static_cast<unsigned>(clamped<int64_t>(lanes, cuda::kWarpSize, kMaxRowLanes)) - 1);
}

/// A launch in which the lanes of one row take several rows in turn. Under expert parallelism most rows need no work,
/// and a CTA for each would cost more than the others' work.
struct RowBatches {
  int lane_shift;
  /// At most 32, so that a warp looks at them all at once.
  int rows;
  int threads;
  int64_t ctas;

  RowBatches(int64_t count, int columns, const cuda::DeviceProps& gpu)
      : lane_shift(moe::lane_shift(count, columns, gpu)) {
    constexpr int kFewestThreads = 128;
    const int64_t lanes_in_three_waves = int64_t{gpu.sm_count} * 1024 * 3;
    rows = static_cast<int>(clamped<int64_t>((count << lane_shift) / lanes_in_three_waves, 1, cuda::kWarpSize));
    // Rows with several warps use barriers, and so need a CTA of their own.
    threads = 1 << lane_shift == cuda::kWarpSize ? kFewestThreads : 1 << lane_shift;
    ctas = ceil_div(count, int64_t{rows} * (threads >> lane_shift));
  }

  /// The first row of this thread's batch.
  __device__ int first() const {
    return static_cast<int>(blockIdx.x * (blockDim.x >> lane_shift) + (threadIdx.x >> lane_shift)) * rows;
  }
};

struct RowPass {
  float values[kHeldVectors][kVector];
};

/// All the threads of a CTA make the same calls, each for its own row.
class RowQuantizer {
 public:
  __device__ RowQuantizer(const CodeRows& to, int shift)
      : to_(to), shift_(shift), lane_(static_cast<int>(threadIdx.x) & ((1 << shift) - 1)) {}

  __device__ int row_in_cta() const { return static_cast<int>(threadIdx.x) >> shift_; }
  __device__ int rows_per_cta() const { return static_cast<int>(blockDim.x) >> shift_; }
  /// The first of this thread's columns in vector `i` of a pass.
  __device__ int column(int pass, int i) const { return (((pass * kHeldVectors + i) << shift_) + lane_) * kVector; }
  /// Whether any lane of the row has columns there.
  __device__ bool is_used(int pass, int i) const {
    return ((pass * kHeldVectors + i) << shift_) * kVector < to_.columns;
  }

  /// Brings so many bytes of a later row into L2.
  __device__ __forceinline__ void prefetch(const void* first, int bytes) const {
    constexpr int kLineBytes = 128;
#pragma unroll 1
    for (int at = lane_ * kLineBytes; at < bytes; at += kLineBytes << shift_) {
      cuda::prefetch_to_l2(static_cast<const char*>(first) + at);
    }
  }

  /// One pass over the floats that start at element `start`, or zeros unless `live`.
  template <DType kType, bool kAligned>
  __device__ __forceinline__ RowPass load(const FloatRows& rows, int64_t start, int pass, bool live) const {
    cuda::FloatVector<kType> vectors[kHeldVectors];
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i)
      vectors[i] = load_vector<kType, kAligned>(rows, start, column(pass, i), live);
    RowPass floats;
#pragma unroll
    for (int i = 0; i < kHeldVectors * kVector; ++i) {
      const float2 pair = vectors[i / kVector].pair(i % kVector / 2);
      floats.values[i / kVector][i % kVector] = i % 2 == 0 ? pair.x : pair.y;
    }
    return floats;
  }

  /// read(pass) returns a RowPass of an input of kType. A `row` of -1 stores nothing.
  template <DType kType, class Read>
  __device__ __forceinline__ void quantize(int64_t row, Read read) {
    quantize_to_each<kType>(
        [&](auto store) {
          if (row >= 0) store(row);
        },
        read);
  }

  /// The same into several rows. for_each_row(store) calls store(row) for each, with all lanes of a warp.
  template <DType kType, class ForEachRow, class Read>
  __device__ __forceinline__ void quantize_to_each(ForEachRow for_each_row, Read read) {
    cuda::make_opaque(lane_);  // Otherwise every column stays in a register from one row to the next.
    const int last_pass = (to_.columns - 1) / (kVector * kHeldVectors) >> shift_;
    const bool by_blocks = to_.block_stride != 0;
    uint32_t amax = 0;
    // A long row's amax is taken backwards, so that its first pass is still in registers when encoding starts.
#pragma unroll 1
    for (int step = by_blocks || to_.are_floats ? 0 : -last_pass; step <= last_pass; ++step) {
      RowPass pass = read(abs(step));
      if (to_.are_floats) {
        store_floats<kType == DType::kFloat32 ? DType::kBFloat16 : kType>(for_each_row, step, pass);
        continue;
      }
      if (!by_blocks && step <= 0) {
#pragma unroll
        for (const auto& vector : pass.values) amax = max(amax, cuda::amax(vector));
        if (step < 0) continue;
        amax = row_amax(amax);
      }
      cuda::DynamicEncoder encoder(to_.type, amax);
#pragma unroll
      for (int i = 0; i < kHeldVectors; ++i) {
        if (!is_used(step, i)) break;
        if (by_blocks) {
          encoder = {to_.type, cuda::max_in_lanes<kBlockLanes>(cuda::amax(pass.values[i]))};
        }
        const uint64_t codes = encoder.encode(to_.type, pass.values[i]);
        for_each_row([&](int64_t row) { store(row, column(step, i), codes, encoder.scale); });
      }
    }
  }

 private:
  static constexpr int kBlockLanes = kScaleBlock / kVector;

  __device__ __forceinline__ uint32_t row_amax(uint32_t value) {
    value = __reduce_max_sync(cuda::kFullMask, value);
    const unsigned warps = (1U << shift_) / cuda::kWarpSize;
    if (warps == 1) return value;
    // Calls alternate between two buffers, so that a fast warp cannot overwrite what a slow one has yet to read.
    __shared__ uint32_t buffers[2][cuda::kWarpSize];
    uint32_t* by_warp = buffers[buffer_ ^= 1];
    if (lane_ % cuda::kWarpSize == 0) by_warp[threadIdx.x / cuda::kWarpSize] = value;
    __syncthreads();
    return __reduce_max_sync(cuda::kFullMask, by_warp[row_in_cta() * warps + (lane_ & (warps - 1))]);
  }

  __device__ __forceinline__ void store(int64_t row, int first, uint64_t codes, float scale) const {
    if (first >= to_.columns) return;
    *reinterpret_cast<uint64_t*>(to_.codes + row * to_.columns + first) = codes;
    if (to_.block_stride == 0 ? first == 0 : lane_ % kBlockLanes == 0) {
      to_.scales[row + first / kScaleBlock * to_.block_stride] = scale;
    }
  }

  template <DType kType, class ForEachRow>
  __device__ __forceinline__ void store_floats(ForEachRow for_each_row, int pass, const RowPass& floats) const {
#pragma unroll
    for (int i = 0; i < kHeldVectors; ++i) {
      if (!is_used(pass, i)) return;
      cuda::FloatVector<kType> vector;
#pragma unroll
      for (int j = 0; j < kVector / 2; ++j) vector.set_pair(j, floats.values[i][2 * j], floats.values[i][2 * j + 1]);
      for_each_row([&](int64_t row) {
        if (column(pass, i) >= to_.columns) return;
        *reinterpret_cast<cuda::FloatVector<kType>*>(to_.codes + 2 * (row * to_.columns + column(pass, i))) = vector;
      });
    }
  }

  const CodeRows& to_;
  int shift_;
  int lane_;
  int buffer_ = 0;
};

}  // namespace narrows::moe
