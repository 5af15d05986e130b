// Loads packed KV tokens into registers, and dequantizes them to bfloat16 in shared memory. Four lanes work on one
// token, and each takes 16 of every 64 bytes.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/global_memory.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared_memory.cuh"
#include "ops/sparse_mla/cuda/dequant.cuh"
#include "ops/sparse_mla/sm90/pipeline.cuh"

namespace narrows::mla::sm90 {

inline constexpr int kLanesPerToken = 4;

__device__ __forceinline__ int lane_in_token() { return lane_index() % kLanesPerToken; }

/// One lane's quarter of a packed KV token, in any encoding.
struct TokenFragment {
  uint4 codes[kValueBoxes];
  uint4 extra[2];  // 16 of the bfloat16 RoPE elements, or the 32 scales of FP4.
  uint2 scales[2];
};

/// Calls load(words, from) for each vector of a lane's fragment.
template <CacheEncoding kEncoding, class Load>
__device__ __forceinline__ void for_each_load(TokenFragment& fragment, TokenAddress address, Load load) {
  constexpr CacheRecord kFormat = cache_record(kEncoding);
  constexpr bool kFourBits = kFormat.codes == CodeType::kMxFp4;
#pragma unroll
  for (int i = 0; i < (kFormat.scale_bytes > 8 ? 2 : 1); ++i) {
    kFourBits ? load(fragment.extra[i], address.scales + 16 * i) : load(fragment.scales[i], address.scales + 8 * i);
  }
#pragma unroll
  for (int i = 0; i < kFormat.coded_dims / (kFourBits ? 128 : 64); ++i) {
    load(fragment.codes[i], address.data + 16 * lane_in_token() + 64 * i);
  }
#pragma unroll
  for (int i = 0; i < (kFormat.dims - kFormat.coded_dims) / 32; ++i) {
    load(fragment.extra[i], address.data + kFormat.tail_offset + 32 * lane_in_token() + 16 * i);
  }
}

template <CacheEncoding kEncoding>
__device__ __forceinline__ void load_fragment_if(bool condition, TokenFragment& fragment, TokenAddress address) {
  for_each_load<kEncoding>(
      fragment, address, [=](auto& words, const uint8_t* from) { cuda::load_evict_first_if(condition, words, from); });
}

template <CacheEncoding kEncoding>
__device__ __forceinline__ void load_fragment_unaligned(TokenFragment& fragment, TokenAddress address) {
  for_each_load<kEncoding>(fragment, address, [](auto& words, const uint8_t* from) {
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; ++i) (&words.x)[i] = __ldg(reinterpret_cast<const uint32_t*>(from) + i);
  });
}

/// Copies a fragment, which waits for its loads and frees their registers for the next ones. The compiler would defer a
/// plain copy, so this one adds a `zero` that it cannot know.
__device__ __forceinline__ TokenFragment wait_for_fragment(TokenFragment fragment, uint32_t zero) {
  const auto add_to_all = [&](auto& vectors) {
#pragma unroll
    for (auto& words : vectors) {
#pragma unroll
      for (int i = 0; i < sizeof(words) / 4; ++i) cuda::add_volatile((&words.x)[i], zero);
    }
  };
  add_to_all(fragment.codes), add_to_all(fragment.extra), add_to_all(fragment.scales);
  return fragment;
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/// The scale of a lane's codes in a box: float32 bits for V3.2, and otherwise a bfloat16x2 with the scale twice.
template <CacheEncoding kEncoding>
__device__ __forceinline__ uint32_t scale_of_box(const TokenFragment& fragment, int box) {
  constexpr int kGroupSize = cache_record(kEncoding).group_size;
  const uint4 scales{fragment.scales[0].x, fragment.scales[0].y, fragment.scales[1].x, fragment.scales[1].y};
  const int group = box * kBoxDims / kGroupSize;
  if constexpr (kEncoding == CacheEncoding::kV32Fp8) return word_of(scales, group);
  const int byte = group % 4 + 16 * lane_in_token() / kGroupSize;
  return e8m0_scale_pair(cuda::permute_bytes(word_of(scales, group / 4), 0, 0x4040 + 0x0101 * byte));
}

/// Dequantizes and stores a lane's 16 dimensions of each box. The eight lanes of two neighbouring tokens have no bank
/// conflict.
template <CacheEncoding kEncoding>
__device__ __forceinline__ void dequantize_and_store(const TokenFragment& fragment, uint32_t stage, int token) {
  constexpr CacheRecord kFormat = cache_record(kEncoding);
  constexpr int kBoxes = kFormat.coded_dims / kBoxDims;
  const uint32_t low = swizzled(stage, token, 2 * lane_in_token());
  const uint32_t high = low ^ 16;
  if constexpr (kFormat.coded_dims < kFormat.dims) {
    cuda::store_shared(low + kBoxes * kBoxBytes, fragment.extra[0]);
    cuda::store_shared(high + kBoxes * kBoxBytes, fragment.extra[1]);
  }
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const uint32_t scale = scale_of_box<kEncoding>(fragment, box);
    const uint4& codes = fragment.codes[box];
    cuda::store_shared(low + box * kBoxBytes, dequantize_e4m3<kEncoding>(codes.x, codes.y, scale));
    cuda::store_shared(high + box * kBoxBytes, dequantize_e4m3<kEncoding>(codes.z, codes.w, scale));
  }
}

/// In FP4, 16 bytes are 32 dimensions, so a lane has half of every other box. Lanes on odd boxes store their two scale
/// groups in reverse order, to avoid bank conflicts with the lanes on even boxes.
template <>
__device__ __forceinline__ void dequantize_and_store<CacheEncoding::kV41Fp4>(const TokenFragment& fragment,
                                                                             uint32_t stage, int token) {
  const int quarter = lane_in_token();
  const bool odd_box = quarter >= 2;
  const uint32_t first = swizzled(stage + (odd_box ? kBoxBytes : 0), token, quarter % 2 * 4 + (odd_box ? 2 : 0));
  const uint32_t scale_bytes = 0x22 * quarter + (odd_box ? 0x01 : 0x10);
#pragma unroll
  for (int i = 0; i < kValueBoxes / 2; ++i) {
    const uint4& all_scales = fragment.extra[i / 2];
    const float2 scales = cuda::unpack_e4m3_pair(static_cast<uint16_t>(
        cuda::permute_bytes(word_of(all_scales, i % 2 * 2), word_of(all_scales, i % 2 * 2 + 1), scale_bytes)));
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const uint32_t codes = odd_box ? word_of(fragment.codes[i], chunk ^ 2) : word_of(fragment.codes[i], chunk);
      cuda::store_shared((first ^ 16 * chunk) + 2 * i * kBoxBytes,
                         dequantize_e2m1(codes, e2m1_scale_pair(chunk < 2 ? scales.x : scales.y)));
    }
  }
}

}  // namespace narrows::mla::sm90
