// A CTA's tokens in shared memory: copied there, or quantized on their way. Each token has its own warps.
#pragma once

#include "cuda/cp_async.cuh"
#include "cuda/encode.cuh"
#include "cuda/shared_memory.cuh"
#include "cuda/warp.cuh"
#include "kernels/gemm/gemv/plan.h"

namespace narrows::gemm::gemv {

template <FormatTraits kTraits, CodeType kCode>
class Tokens {
 public:
  /// The activations' rows from `first` on.
  __device__ __forceinline__ Tokens(const GemmParams& params, const Plan& plan, uint8_t* memory, int first, int count)
      : params_(params),
        plan_(plan),
        memory_(memory),
        lanes_(cuda::kWarpSize << plan.token_warp_shift),
        lane_(static_cast<int>(threadIdx.x) & (lanes_ - 1)),
        token_(static_cast<int>(threadIdx.x / cuda::kWarpSize) >> plan.token_warp_shift),
        row_(first + token_),
        columns_(token_ < count ? plan.k_blocks.value() * kBlockK : 0) {}

  /// Starts the copies, as one group. Columns past K become zeros.
  __device__ __forceinline__ void load() const {
    const uint8_t* from = params_.a + row_ * params_.a_stride;
    if (quantizes()) {
      const int bytes = float_bytes();
#pragma unroll 1
      for (int column = lane_ * kVector; column < columns_; column += lanes_ * kVector) {
        const uint32_t to = cuda::shared_address(floats()) + column * bytes;
        cuda::cp_async_16(to, from + column * bytes, column < params_.k);
        if (bytes == 4) cuda::cp_async_16(to + kChunkBytes, from + column * bytes + kChunkBytes, column < params_.k);
      }
    } else {
      const int bytes = static_cast<int>(params_.k) * kTraits.token_bytes;
#pragma unroll 1
      for (int chunk = lane_; chunk * kChunkBytes < columns_ * kTraits.token_bytes; chunk += lanes_) {
        cuda::cp_async_16(cuda::shared_address(codes(chunk)), from + chunk * kChunkBytes, chunk * kChunkBytes < bytes);
      }
      if constexpr (kTraits.token_bytes == 1) {
#pragma unroll 1
        for (int block = lane_; block * kBlockK < (kTraits.block_scaled ? columns_ : min(columns_, 1));
             block += lanes_) {
          cuda::cp_async_4(cuda::shared_address(scale(block)),
                           params_.a_scale + row_ * params_.a_scale_stride + block * params_.a_scale_block_stride);
        }
      }
    }
    cuda::cp_async_commit();
  }

  /// All threads call it once their own copies have arrived.
  __device__ __forceinline__ void finish() const {
    if constexpr (kTraits.token_bytes == 1) {
      if (quantizes()) quantize();
    }
  }

 private:
  static constexpr int kVector = cuda::kVector;

  __device__ bool quantizes() const { return kTraits.token_bytes == 1 && params_.quantizes_a; }
  __device__ int float_bytes() const { return params_.a_dtype == DType::kFloat32 ? 4 : 2; }
  __device__ uint8_t* floats() const { return memory_ + plan_.shared.scratch + token_ * columns_ * float_bytes(); }
  __device__ uint8_t* codes(int chunk) const {
    return memory_ + plan_.shared.tokens + (chunk ^ (token_ & plan_.swizzle)) * plan_.chunk_stride +
           token_ * plan_.token_stride;
  }
  __device__ float* scale(int block) const {
    return reinterpret_cast<float*>(memory_ + plan_.shared.token_scales) + block * kMaxTokens + token_;
  }

  template <DType kType>
  __device__ __forceinline__ void read_as(int column, float (&values)[kVector]) const {
    const auto vector = reinterpret_cast<const cuda::FloatVector<kType>*>(floats())[column / kVector];
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) values[2 * i] = vector.pair(i).x, values[2 * i + 1] = vector.pair(i).y;
  }

  __device__ __forceinline__ void read(int column, float (&values)[kVector]) const {
    if (params_.a_dtype == DType::kBFloat16) return read_as<DType::kBFloat16>(column, values);
    params_.a_dtype == DType::kFloat16 ? read_as<DType::kFloat16>(column, values)
                                       : read_as<DType::kFloat32>(column, values);
  }

  __device__ __forceinline__ uint32_t token_amax() const {
    uint32_t amax = 0;
#pragma unroll 1
    for (int column = lane_ * kVector; column < columns_; column += lanes_ * kVector) {
      float values[kVector];
      read(column, values);
      amax = max(amax, cuda::amax(values));
    }
    auto* by_warp = reinterpret_cast<uint32_t*>(memory_ + plan_.shared.reduction);
    amax = __reduce_max_sync(cuda::kFullMask, amax);
    if (lane_ % cuda::kWarpSize == 0) by_warp[threadIdx.x / cuda::kWarpSize] = amax;
    __syncthreads();
    const int warps = 1 << plan_.token_warp_shift;
    return __reduce_max_sync(cuda::kFullMask, by_warp[token_ * warps + (lane_ & (warps - 1))]);
  }

  /// Each thread reads only the floats that it copied.
  __device__ __forceinline__ void quantize() const {
    constexpr int kBlockLanes = kBlockK / kVector;
    cuda::DynamicEncoder encoder(kCode, kTraits.block_scaled ? 0 : token_amax());
#pragma unroll 1
    for (int first = lane_ / cuda::kWarpSize * cuda::kWarpSize; first * kVector < columns_; first += lanes_) {
      const int column = (first + lane_ % cuda::kWarpSize) * kVector;
      float values[kVector] = {};
      if (column < columns_) read(column, values);
      if constexpr (kTraits.block_scaled) encoder = {kCode, cuda::max_in_lanes<kBlockLanes>(cuda::amax(values))};
      if (column >= columns_) continue;
      *reinterpret_cast<uint64_t*>(codes(column / kChunkBytes) + column % kChunkBytes) = encoder.encode(kCode, values);
      if ((kTraits.block_scaled ? column % kBlockK : column) == 0) *scale(column / kBlockK) = encoder.scale;
    }
  }

  const GemmParams& params_;
  const Plan& plan_;
  uint8_t* memory_;
  /// The threads of each token, and this one's number among them.
  int lanes_;
  int lane_;
  int token_;
  int row_;
  /// In whole K blocks, or 0 if this warp has no token.
  int columns_;
};

}  // namespace narrows::gemm::gemv
