// From a stage to the A operands of a warp's MMAs: K for QK, and Vᵀ for PV.
//
// The order of a box's dimensions along an MMA is free, as long as Q and the output follow it. With ldmatrix it is the
// natural one. With a quantized cache, lane 4r + q takes the 16 dimensions from 16q on, which are one load.
#pragma once

#include "cuda/mma_sync.cuh"
#include "ops/sparse_mla/cuda/mma_sync/gather.cuh"

namespace narrows::mla::mma_sync {

/// The MMAs that cover a box: along K in QK, and along M in PV.
inline constexpr int kBoxMmas = kBoxDims / 16;

/// Each warp also takes an eighth of the dimensions that only K has, and each lane of a quad two of those.
__device__ __forceinline__ int first_rope_dim(uint32_t thread) {
  return thread / kWarpSize * (kMlaRopeDims / kWarps) + thread % 4 * 2;
}

template <int kTokens>
struct KvOperands {
  uint32_t box[kTokens / 16][kBoxMmas][4];
  uint32_t rope[kTokens / 16][2];

  __device__ __forceinline__ void load_swizzled_keys(const uint8_t* stage, bool has_rope) {
    const uint32_t first = swizzled(stage, lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int i = 0; i < kBoxMmas; ++i) cuda::ldmatrix_x4(box[0][i], first ^ 32 * i);
    const int row = lane_index() / 4;
    load_rope(stage + row * kSwizzledRowBytes + 2 * kMlaValueDims + (2 * first_rope_dim(threadIdx.x) ^ 16 * row),
              kSwizzledRowBytes, has_rope);
  }

  __device__ __forceinline__ void load_swizzled_values(const uint8_t* stage) {
    const uint32_t first = swizzled(stage, lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
#pragma unroll
    for (int i = 0; i < kBoxMmas; ++i) cuda::ldmatrix_x4_trans(box[0][i], first ^ 32 * i);
  }

  __device__ __forceinline__ void dequantize_keys(const StageLayout& layout, const uint8_t* stage, bool has_rope,
                                                  uint32_t thread) {
    using enum CacheEncoding;
    constexpr CacheRecord kV4 = cache_record(kV4Fp8);
    static_assert(padded_row_bytes(kV4) == padded_row_bytes(cache_record(kV41Fp8)));
    const CacheEncoding encoding = layout.encoding;
    const uint32_t dim = thread / kWarpSize * kBoxDims + thread % 4 * 16;
    const uint32_t token = thread % kWarpSize / 4;
    const uint8_t* row = stage + token * layout.row_bytes;
    const uint8_t* scales = stage + kTokens * layout.row_bytes + token * layout.scale_bytes;
    if (encoding == kV41Fp4) {
      dequantize<kV41Fp4>(row + dim / 2, scales + group_of<kV41Fp4>(dim));
    } else if (encoding == kV32Fp8) {
      dequantize<kV32Fp8>(row + dim, scales + group_of<kV32Fp8>(dim) * sizeof(float));
    } else if (encoding == kV41Fp8 || (encoding == kV4Fp8 && dim < kV4.coded_dims)) {
      // These two differ only in where their scales lie.
      dequantize<kV41Fp8>(row + dim, scales + (encoding == kV4Fp8 ? group_of<kV4Fp8>(dim) : group_of<kV41Fp8>(dim)),
                          layout.scale_bytes);
    } else {
      load_16_bit(row + 2 * dim - (encoding == kPlain ? 0 : 2 * kV4.coded_dims - kV4.tail_offset), layout.row_bytes);
    }
    load_rope(row + layout.rope_offset + 2 * first_rope_dim(thread), layout.row_bytes, has_rope);
  }

  /// From dequantize_keys' K to Vᵀ. In MMA m, row r is then dimension 16 (r / 2) + 4m + r % 2, and row r + 8 is two on.
  __device__ __forceinline__ void transpose() {
#pragma unroll
    for (auto& group : box) {
#pragma unroll
      for (auto& a : group) {
        const uint32_t second = cuda::movmatrix_trans(a[2]);
        a[0] = cuda::movmatrix_trans(a[0]), a[2] = cuda::movmatrix_trans(a[1]), a[3] = cuda::movmatrix_trans(a[3]);
        a[1] = second;
      }
    }
  }

 private:
  __device__ __forceinline__ static uint32_t swizzled(const uint8_t* stage, int row, int chunk) {
    return cuda::shared_address(stage) + row * kSwizzledRowBytes + warp_index() * 2 * kBoxDims + (chunk ^ row % 8) * 16;
  }

  template <CacheEncoding kEncoding>
  __device__ __forceinline__ static uint32_t group_of(uint32_t dim) {
    return dim / cache_record(kEncoding).group_size;
  }

  __device__ __forceinline__ void load_rope(const uint8_t* own, int row_bytes, bool has_rope) {
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i)
      rope[i / 2][i % 2] = has_rope ? *reinterpret_cast<const uint32_t*>(own + 8 * i * row_bytes) : 0;
  }

  /// The lane's 16 dimensions of token 8i + lane / 4.
  __device__ __forceinline__ void set_token(int i, const uint4& low, const uint4& high) {
    const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int pair = 0; pair < 2 * kBoxMmas; ++pair) box[i / 2][pair / 2][pair % 2 * 2 + i % 2] = pairs[pair];
  }

  /// A load fills consecutive registers, but an operand alternates between two tokens. ptxas would rearrange them for
  /// every MMA anew, so this copies them once, by adding a zero that it cannot know.
  __device__ __forceinline__ void load_16_bit(const uint8_t* first, int row_bytes) {
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      const auto* from = reinterpret_cast<const uint4*>(first + 8 * i * row_bytes);
      uint4 halves[] = {from[0], from[1]};
#pragma unroll
      for (uint4& words : halves) {
        for (uint32_t* word : {&words.x, &words.y, &words.z, &words.w}) cuda::add_volatile(*word, row_bytes & 1);
      }
      set_token(i, halves[0], halves[1]);
    }
  }

  template <CacheEncoding kEncoding>
  __device__ __forceinline__ void dequantize(const uint8_t* first_codes, const uint8_t* first_scale,
                                             int scale_bytes = cache_record(kEncoding).scale_bytes) {
    constexpr int kRowBytes = padded_row_bytes(cache_record(kEncoding));
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      const uint8_t* own_codes = first_codes + 8 * i * kRowBytes;
      const uint8_t* own_scale = first_scale + 8 * i * scale_bytes;
      if constexpr (kEncoding == CacheEncoding::kV41Fp4) {
        const uint2 codes = *reinterpret_cast<const uint2*>(own_codes);
        const uint32_t scale = e2m1_scale_pair(cuda::unpack_e4m3_pair(*own_scale).x);
        set_token(i, dequantize_e2m1(codes.x, scale), dequantize_e2m1(codes.y, scale));
      } else {
        const uint4 codes = *reinterpret_cast<const uint4*>(own_codes);
        const uint32_t scale = kEncoding == CacheEncoding::kV32Fp8 ? *reinterpret_cast<const uint32_t*>(own_scale)
                                                                   : e8m0_scale_pair(*own_scale * 0x10001U);
        set_token(i, dequantize_e4m3<kEncoding>(codes.x, codes.y, scale),
                  dequantize_e4m3<kEncoding>(codes.z, codes.w, scale));
      }
    }
  }
};

}  // namespace narrows::mla::mma_sync
